//! Recognizes the quantized layers of a safetensors checkpoint, by the names and shapes that each
//! library gives its tensors, and says which built-in scheme reads them.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::files::Stored;
use crate::scheme::{Origin, Settings};

/// A layer that is several tensors.
#[derive(Clone, Serialize, Deserialize)]
pub struct Parts {
    /// The scheme, with the settings that decide its kernel.
    pub origin: Origin,
    /// The settings that only this layer has.
    pub own: Settings,
    /// By the names of the scheme's fields.
    pub tensors: BTreeMap<String, Stored>,
    /// Why its values are not known, though its speed is.
    pub doubt: Option<String>,
}

/// The tensors of one module, and what the checkpoint says about its quantization.
pub struct Module<'a> {
    pub name: &'a str,
    pub tensors: &'a BTreeMap<&'a str, &'a Stored>,
    pub config: &'a Value,
}

/// The layer, and the `[N, K]` of each of its matrices.
type Found = (Parts, [usize; 2]);

/// The name of the module, if `name` is that of a tensor that could hold its codes.
pub fn module_of(name: &str) -> Option<&str> {
    let suffixes = [".weight", ".qweight", ".weight_packed", "_blocks"];
    suffixes.into_iter().find_map(|suffix| name.strip_suffix(suffix))
}

impl Module<'_> {
    /// `None` if `codes` stands alone, or is in a format that this version does not know.
    pub fn recognize(&self, codes: &Stored) -> Result<Option<Found>> {
        let has = |suffix| self.get(suffix).is_some();
        let found = match (&codes.name[self.name.len()..], &*codes.ty) {
            (".qweight", "i32") if has(".qzeros") && has(".scales") => self.gptq_or_awq(codes),
            (".weight", _) if has(".weight.absmax") => self.bitsandbytes(codes),
            (".weight", "u32") if has(".biases") => self.mlx(codes),
            (".weight", "u32") if has(".scales") => self.microscaled(codes, ".scales"),
            ("_blocks", "u8") if has("_scales") => self.microscaled(codes, "_scales"),
            (".weight_packed", "i32") => self.pack_quantized(codes),
            (_, "u8") if has(".weight_scale") => self.microscaled(codes, ".weight_scale"),
            (_, "f8_e4m3" | "f8_e5m2") if has(".weight_scale_inv") => {
                self.fp8(codes, ".weight_scale_inv")
            }
            (_, "f8_e4m3" | "f8_e5m2") if has(".weight_scale") => self.fp8(codes, ".weight_scale"),
            (".weight", "i8") if has(".weight_scale") && !has(".weight_zero_point") => {
                self.int8(codes)
            }
            _ => Ok(None),
        };
        found.with_context(|| format!("the tensors of {:?} do not fit together", self.name))
    }

    fn gptq_or_awq(&self, qweight: &Stored) -> Result<Option<Found>> {
        let ([rows, columns], [groups, n]) = (sides(qweight)?, sides(self.need(".scales")?)?);
        let tensors = self.all(&["qweight", "qzeros", "scales", "g_idx"]);
        if columns * 8 == n {
            let settings = [("group", self.group(rows, groups))];
            return Ok(Some((parts("awq", &settings, tensors), [n, rows])));
        }
        // AWQ's other layouts have tensors of the same names.
        if columns != n || self.setting("quant_method") == "awq" {
            return Ok(None);
        }
        let width = sides(self.need(".qzeros")?)?[1] * 32 / n;
        ensure!(width > 0, "`qzeros` has less than a bit for each of {n} outputs");
        let k = self.get(".g_idx").map_or(rows * 32 / width, |list| list.shape.iter().product());
        let mut layer =
            parts("gptq", &[("width", width), ("group", self.group(k, groups))], tensors);
        let mut stated = ["checkpoint_format", "format"].into_iter();
        match stated.find_map(|key| self.setting(key).as_str()) {
            Some("gptq") => _ = layer.origin.settings.insert("zero_bias".into(), "1".into()),
            Some("gptq_v2") => _ = layer.origin.settings.insert("zero_bias".into(), "0".into()),
            _ => {
                let doubt = "its zero points are unknown without a `checkpoint_format` of `gptq` \
                             or `gptq_v2` in the model's quantization_config";
                layer.doubt = Some(doubt.into());
            }
        }
        Ok(Some((layer, [n, k])))
    }

    fn bitsandbytes(&self, codes: &Stored) -> Result<Option<Found>> {
        #[derive(Deserialize)]
        struct State {
            shape: [usize; 2],
            blocksize: usize,
            nested_blocksize: Option<usize>,
            nested_offset: Option<f32>,
        }
        let named = |kind| self.get(&format!(".weight.quant_state.bitsandbytes__{kind}"));
        let state = named("nf4").or(named("fp4")).context("there is no `quant_state`")?;
        let state: State =
            serde_json::from_slice(&state.read_part(0, 1)?).context("`quant_state` is damaged")?;
        let names = ["absmax", "quant_map", "nested_absmax", "nested_quant_map"];
        let mut tensors =
            Vec::from_iter(names.map(|name| (name, self.get(&format!(".weight.{name}")))));
        // For sharding, the bytes may be declared as floats.
        let bytes = Stored { ty: "u8".into(), ..codes.clone() };
        tensors.push(("weight", Some(&bytes)));
        let group = ("group", state.blocksize);
        let mut layer = match state.nested_blocksize {
            Some(nested) => parts("bnb4nested", &[group, ("nested_group", nested)], tensors),
            None => parts("bnb4", &[group], tensors),
        };
        layer.own.extend(state.nested_offset.map(|it| ("nested_offset".into(), it.to_string())));
        Ok(Some((layer, state.shape)))
    }

    fn mlx(&self, weight: &Stored) -> Result<Option<Found>> {
        let ([n, words], [_, groups]) = (sides(weight)?, sides(self.need(".scales")?)?);
        let own = self.config[self.name]["group_size"].as_u64();
        let group =
            own.or(self.setting("group_size").as_u64()).filter(|it| (1..1 << 24).contains(it));
        let group = group.context("config.json gives no `group_size`")? as usize;
        let k = groups.saturating_mul(group);
        let settings = [("width", words * 32 / k), ("group", group)];
        Ok(Some((parts("mlx", &settings, self.all(&["weight", "scales", "biases"])), [n, k])))
    }

    fn pack_quantized(&self, packed: &Stored) -> Result<Option<Found>> {
        let stored = self.need(".weight_shape")?;
        let (bytes, size) = (stored.read_part(0, 1)?, if stored.ty == "i64" { 8 } else { 4 });
        let number =
            |bytes: &[u8]| bytes.iter().rfold(0, |all, &byte| all << 8 | usize::from(byte));
        let [n @ (1..), k @ (1..)] = Vec::from_iter(bytes.chunks(size).map(number))[..] else {
            bail!("`weight_shape` is not two sizes");
        };
        let groups = self.need(".weight_scale")?.shape.get(1).copied().unwrap_or(1);
        let settings = [("width", sides(packed)?[1] * 32 / k), ("group", self.group(k, groups))];
        let tensors =
            self.all(&["weight_packed", "weight_scale", "weight_zero_point", "weight_g_idx"]);
        let mut layer = parts("packquantized", &settings, tensors);
        for optional in ["weight_zero_point", "weight_g_idx"] {
            if layer.tensors.contains_key(optional) {
                layer.origin.settings.insert(optional.into(), "some".into());
            }
        }
        Ok(Some((layer, [n, k])))
    }

    /// Codes in bytes, with a byte for the scale of 16 or 32 of them.
    fn microscaled(&self, codes: &Stored, scale: &str) -> Result<Option<Found>> {
        let scale = self.need(scale)?;
        let [n, groups] = sides(scale)?;
        let length = |tensor: &Stored| tensor.bytes.end - tensor.bytes.start;
        let global = |suffix, key| self.get(suffix).map(|tensor| (tensor, key));
        let (name, group, global) = match (length(codes) / length(scale).max(1), &*scale.ty) {
            (8, "f8_e4m3" | "u8") => match global(".weight_global_scale", "global_scale") {
                None => ("nvfp4scaled", 16, global(".weight_scale_2", "per_tensor_scale")),
                divisor => ("nvfp4divided", 16, divisor),
            },
            (16, "u8" | "f8_e8m0") => ("mxe2m1", 32, None),
            (32, "u8" | "f8_e8m0") if codes.ty == "f8_e5m2" => ("mxe5m2", 32, None),
            (32, "u8" | "f8_e8m0") if codes.ty != "u8" => ("mxe4m3", 32, None),
            _ => return Ok(None),
        };
        let bytes = Stored { ty: "u8".into(), ..codes.clone() };
        let mut layer = parts(name, &[], vec![("qdata", Some(&bytes)), ("scale", Some(scale))]);
        if group == 16 && global.is_none() {
            layer.own.insert("per_tensor_scale".into(), "1".into());
        }
        if let Some((tensor, key)) = global {
            let value = tensor.floats(0, 1)?.first().copied().context("a scale is empty")?;
            layer.own.insert(key.into(), value.to_string());
        }
        Ok(Some((layer, [n, groups * group])))
    }

    fn fp8(&self, codes: &Stored, suffix: &str) -> Result<Option<Found>> {
        let (scale, [n, k]) = (self.need(suffix)?, sides(codes)?);
        if scale.float_format().is_none() {
            return self.microscaled(codes, suffix);
        }
        let [row_groups, groups] = sides(scale).unwrap_or([scale.shape.iter().product(), 1]);
        let settings = [("rows", part(n, row_groups)), ("group", part(k, groups))];
        let layer =
            parts("fp8block", &settings, vec![("qdata", Some(codes)), ("scale", Some(scale))]);
        Ok((codes.ty == "f8_e4m3").then_some((layer, [n, k])))
    }

    fn int8(&self, codes: &Stored) -> Result<Option<Found>> {
        let (scales, shape) = (self.need(".weight_scale")?, sides(codes)?);
        let layer = parts("int8", &[], vec![("codes", Some(codes)), ("scales", Some(scales))]);
        Ok([1, shape[0]].contains(&scales.shape.iter().product()).then_some((layer, shape)))
    }

    fn get(&self, suffix: &str) -> Option<&Stored> {
        self.tensors.get(&*format!("{}{suffix}", self.name)).copied()
    }

    fn need(&self, suffix: &str) -> Result<&Stored> {
        self.get(suffix).with_context(|| format!("there is no `{}`", &suffix[1..]))
    }

    fn all(&self, names: &[&'static str]) -> Vec<(&'static str, Option<&Stored>)> {
        names.iter().map(|name| (*name, self.get(&format!(".{name}")))).collect()
    }

    fn setting(&self, key: &str) -> &Value {
        &self.config[key]
    }

    /// The configured length, if `count` such groups make `k`.
    fn group(&self, k: usize, count: usize) -> usize {
        let stated = self.setting("group_size").as_u64().map(|length| length as usize);
        stated.filter(|&length| length > 0 && k.div_ceil(length) == count).unwrap_or(part(k, count))
    }
}

/// The length of `count` parts of `total`, of which the last may be short. One part gets a length
/// that is the same for every layer, so that they share a name.
fn part(total: usize, count: usize) -> usize {
    const WHOLE: usize = 1 << 24;
    let least = total.div_ceil(count.max(1)).max(1);
    let round = if count == 1 { WHOLE } else { least.next_power_of_two() };
    if total.div_ceil(round) == count { round } else { least }
}

/// Its last two dimensions.
fn sides(tensor: &Stored) -> Result<[usize; 2]> {
    let Stored { name, shape, .. } = tensor;
    let sides = shape.last_chunk().copied().filter(|sides| !sides.contains(&0));
    sides.with_context(|| format!("{name:?} has the shape {shape:?}"))
}

fn parts(name: &str, settings: &[(&str, usize)], tensors: Vec<(&str, Option<&Stored>)>) -> Parts {
    let settings = settings.iter().map(|(key, value)| (key.to_string(), value.to_string()));
    let tensors = tensors.into_iter().filter_map(|(name, it)| Some((name.into(), it?.clone())));
    Parts {
        origin: Origin { name: name.into(), file: None, settings: settings.collect() },
        own: Settings::new(),
        tensors: tensors.collect(),
        doubt: None,
    }
}
