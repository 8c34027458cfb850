//! Mistakes in the arguments, and hints for misspelt names.

use std::fmt::{self, Display};

/// A mistake in the arguments that shows only after parsing. It exits with status 2.
#[derive(Debug)]
pub struct WrongUsage(pub String);

impl Display for WrongUsage {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for WrongUsage {}

/// The end of a complaint about `name`: the nearest of `known`, or nothing if none is near.
pub fn did_you_mean(name: &str, known: impl IntoIterator<Item = impl AsRef<str>>) -> String {
    let plain = |name: &str| name.to_lowercase().replace(['_', '-'], "");
    let wanted = plain(name);
    let slips = |other: &str| strsim::osa_distance(&wanted, &plain(other));
    let allowed = wanted.chars().count().div_ceil(4);
    let nearest = known.into_iter().min_by_key(|other| slips(other.as_ref()));
    match nearest.filter(|other| slips(other.as_ref()) <= allowed) {
        Some(other) => format!("; did you mean `{}`?", other.as_ref().escape_debug()),
        None => String::new(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_near_name_is_offered() {
        let hint = |name| did_you_mean(name, ["q4_0", "iq4_nl", "winners"]);
        assert_eq!(hint("IQ4_LN"), "; did you mean `iq4_nl`?");
        assert_eq!(hint("winer"), "; did you mean `winners`?");
        assert_eq!([hint("fp8"), hint("")], ["", ""]);
    }
}
