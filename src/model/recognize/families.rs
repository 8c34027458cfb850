//! Families of formats that no scheme can be. Their layers are left out by name.

use super::leave_out;
use crate::Result;
use crate::model::Model;

struct Family {
    /// What a layer has, as the reason names it.
    name: &'static str,
    /// Its values of `quant_method`, and of the key `format`.
    words: &'static [&'static str],
    /// The tensors that tell a layer of it, if all in one of these lists are there.
    marks: &'static [&'static [&'static str]],
}

const FAMILIES: [Family; 10] = [
    Family {
        name: "AQLM's additive codebooks",
        words: &["aqlm"],
        marks: &[&["codebooks", "codes"]],
    },
    Family {
        name: "VPTQ's learned vector codebooks",
        words: &["vptq"],
        marks: &[&["centroids.weight", "indices"]],
    },
    Family { name: "HIGGS's vector codebooks", words: &["higgs"], marks: &[&["tables2"]] },
    Family { name: "QuIP#'s lattice codebooks", words: &["quip"], marks: &[&["Qidxs"]] },
    Family {
        name: "QTIP's trellis with a stored table",
        words: &["qtip"],
        marks: &[&["trellis", "tlut"]],
    },
    Family {
        name: "SpQR's sparse outliers",
        words: &["spqr"],
        marks: &[&["col_vals", "row_offsets"]],
    },
    Family {
        name: "SqueezeLLM's sparse outliers",
        words: &[],
        marks: &[&["lookup_table", "vals"]],
    },
    Family {
        name: "2:4 sparsity",
        words: &["gptq_marlin_24", "marlin_24", "marlin-24"],
        marks: &[&["B_24", "B_meta"], &["weight_packed", "meta"]],
    },
    Family {
        name: "2:4 or unstructured sparsity in a bit mask",
        words: &["sparse-24-bitmask", "sparse-bitmask"],
        marks: &[&["compressed", "bitmask"]],
    },
    Family {
        name: "ParoQuant's plane rotations",
        words: &["paroquant"],
        marks: &[&["pairs", "theta"]],
    },
];

fn refuse(family: Option<&Family>) -> Result<()> {
    let Some(Family { name, .. }) = family else { return Ok(()) };
    leave_out!("it has {name}, which this version cannot multiply by")
}

/// Fails if `word`, which is a quantizer's method or format, names a family.
pub(super) fn check_word(word: &str) -> Result<()> {
    refuse(FAMILIES.iter().find(|family| family.words.contains(&word)))
}

/// Fails if the tensor `name` belongs to a layer of a family. It may lie in a submodule of that layer.
pub(super) fn check_tensor(model: &Model, name: &str) -> Result<()> {
    let layers = || name.rmatch_indices('.').take(2).map(|(dot, _)| &name[..=dot]);
    let has = |marks: &&[&str]| {
        layers()
            .any(|layer| marks.iter().all(|mark| model.tensor(&format!("{layer}{mark}")).is_some()))
    };
    refuse(FAMILIES.iter().find(|family| family.marks.iter().any(has)))
}
