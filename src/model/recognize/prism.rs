//! The GGUF keys `prism.hadamard.*`, with which Bonsai 2 declares that inputs are rotated.

use nibblesmith_dsl::ir::transform::Transform;

use super::leave_out;
use crate::model::gguf::{Gguf, Value, quoted};
use crate::sys::error::ensure;
use crate::{Error, ErrorKind, Result};

const PREFIX: &str = "prism.hadamard.";

/// The keys that may have only one value, if they are there.
const FIXED: [(&str, &str); 2] =
    [("transform", "normalized-sylvester-walsh-hadamard"), ("axis", "input-last-dimension")];

/// The other keys that are known.
const READ: [&str; 9] = [
    "version",
    "tied_output",
    "block_size",
    "weight_names",
    "inverse_weight_names",
    "sign_mode",
    "sign_widths",
    "sign_values",
    "gdn_v_grouped",
];

/// The transform of the tensor `name`, which has `k` columns.
pub(super) fn transform<R>(file: &Gguf<R>, name: &str, k: usize) -> Result<Transform> {
    let mut transform = Transform::default();
    let keys = || file.metadata().filter_map(|(key, _)| key.strip_prefix(PREFIX));
    if keys().next().is_none() {
        return Ok(transform);
    }
    // Another version or another key may rotate tensors that no list has.
    let is_known = |key: &&str| READ.contains(key) || FIXED.iter().any(|it| it.0 == *key);
    if let Some(key) = keys().find(|key| !is_known(key)) {
        leave_out!("this version does not know the key {}", quoted(&format!("{PREFIX}{key}")));
    } else if let Some(version) =
        optional::<_, u64>(file, "version")?.filter(|it| !matches!(it, 1 | 2))
    {
        leave_out!("this version does not know version {version} of `{PREFIX}*`");
    }
    // Undoing the rotation on an embedding's row gives the same matrix as rotating its input does.
    // So it also serves as the output layer, which is all that version 2 and `tied_output` say.
    let forward: &[String] = required(file, "weight_names")?;
    let inverse: &[String] = optional(file, "inverse_weight_names")?.unwrap_or_default();
    if !forward.iter().chain(inverse).any(|listed| listed == name) {
        return Ok(transform);
    }
    for (key, known) in FIXED {
        if let Some(other) = optional::<_, &str>(file, key)?.filter(|it| *it != known) {
            leave_out!("this version does not know the `{PREFIX}{key}` {}", quoted(other));
        }
    }
    transform.input.block = required(file, "block_size")?;
    transform.input.vector = match required(file, "sign_mode")? {
        "identity" => None,
        "explicit" => Some(signs(file, k)?.iter().map(|&sign| sign as f32).collect()),
        other => leave_out!("this version does not know the `{PREFIX}sign_mode` {}", quoted(other)),
    };
    if optional(file, "gdn_v_grouped")? == Some(true) && name.contains(".ssm_out.") {
        transform.order = grouped_heads(file, k)?.map(Into::into);
    }
    transform.validate([0, k]).map_err(|error| invalid(Error::new(error).about("its rotation")))?;
    Ok(transform)
}

/// The signs of all inputs that are `k` wide.
fn signs<R>(file: &Gguf<R>, k: usize) -> Result<&[i32]> {
    let (widths, mut rest): (&[i32], &[i32]) =
        (required(file, "sign_widths")?, required(file, "sign_values")?);
    let total: i64 = widths.iter().map(|&width| i64::from(width)).sum();
    ensure!(
        widths.iter().all(|&width| width >= 0) && total == rest.len() as i64,
        InvalidFile,
        "`{PREFIX}sign_widths` does not divide the {} values of `sign_values`",
        rest.len()
    );
    let mut all = widths.iter().filter_map(|&width| rest.split_off(..width as usize));
    let missing = || invalid(Error::new(format!("`{PREFIX}sign_widths` does not have k = {k}")));
    let signs = all.find(|signs| signs.len() == k).ok_or_else(missing)?;
    ensure!(
        signs.iter().all(|sign| matches!(sign, 1 | -1)),
        InvalidFile,
        "`{PREFIX}sign_values` has values other than 1 and -1"
    );
    Ok(signs)
}

/// In a GGUF model a gated delta net gives the first value head of every key head, then the second,
/// and so on. Its rotated weights have all value heads of one key head together.
fn grouped_heads<R>(file: &Gguf<R>, k: usize) -> Result<Option<Vec<u32>>> {
    let architecture: &str = file.get("general.architecture").map_err(invalid)?;
    let count = |key| file.get::<usize>(&format!("{architecture}.ssm.{key}")).map_err(invalid);
    let (values, keys) = (count("time_step_rank")?, count("group_count")?);
    ensure!(
        values > 0 && values.is_multiple_of(keys) && k.is_multiple_of(values) && k < 1 << 30,
        InvalidFile,
        "its k = {k} inputs are not {values} value heads of {keys} key heads"
    );
    let (each, width) = (values / keys, k / values);
    let column = |at: usize| (at / width % each * keys + at / width / each) * width + at % width;
    let order = || crate::sys::memory::collect((0..k).map(|at| column(at) as u32), "an order");
    (each > 1).then(order).transpose()
}

fn required<'a, R, T: TryFrom<&'a Value, Error = Error>>(
    file: &'a Gguf<R>,
    key: &str,
) -> Result<T> {
    file.get(&format!("{PREFIX}{key}")).map_err(invalid)
}

fn optional<'a, R, T: TryFrom<&'a Value, Error = Error>>(
    file: &'a Gguf<R>,
    key: &str,
) -> Result<Option<T>> {
    file.value(&format!("{PREFIX}{key}")).map(|_| required(file, key)).transpose()
}

fn invalid(error: Error) -> Error {
    ErrorKind::InvalidFile.error(error.to_string())
}
