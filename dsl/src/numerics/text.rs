//! Numerics as one line of text, in which they travel from a scheme to its kernels, the
//! runtime and the tuner: `block=256 bits=4 map=linear:0 scale=f16/256*0..63/32`.

use std::fmt::{self, Display};
use std::str::FromStr;

use super::{Factor, Float, FloatFormat, Map, Numerics, Small};

impl Display for Numerics {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "block={} bits={} map=", self.block, self.code_bits)?;
        match &self.map {
            Map::Linear(lowest) => write!(f, "linear:{lowest}"),
            Map::Integers(levels) => write!(f, "integers:{}", join(levels)),
            Map::Floats(levels) => write!(f, "floats:{}", join(levels)),
        }?;
        if let Some(zero) = self.zero {
            write!(f, " zero={zero}")?;
        }
        write!(f, " scale={}", self.scale)?;
        self.offset.map_or(Ok(()), |offset| write!(f, " offset={offset}"))
    }
}

impl Display for Factor {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}/{}", self.float.format.name(), self.float.group)?;
        self.small.map_or(Ok(()), |small| write!(f, "*{small}"))
    }
}

impl Display for Small {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}..{}/{}", self.min, self.max, self.group)
    }
}

fn join(values: &[impl ToString]) -> String {
    values.iter().map(ToString::to_string).collect::<Vec<_>>().join(",")
}

impl FromStr for Numerics {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let numerics = parse(text).ok_or_else(|| format!("`{text}` does not describe numerics"))?;
        numerics.validate()?;
        Ok(numerics)
    }
}

fn parse(text: &str) -> Option<Numerics> {
    let part =
        |key: &str| text.split(' ').find_map(|word| word.strip_prefix(key)?.strip_prefix('='));
    Some(Numerics {
        block: part("block")?.parse().ok()?,
        code_bits: part("bits")?.parse().ok()?,
        map: match part("map")?.split_once(':')? {
            ("linear", lowest) => Map::Linear(lowest.parse().ok()?),
            ("integers", levels) => Map::Integers(list(levels)?),
            ("floats", levels) => Map::Floats(list(levels)?),
            _ => return None,
        },
        zero: optional(part("zero"), small)?,
        scale: factor(part("scale")?)?,
        offset: optional(part("offset"), factor)?,
    })
}

/// `Some(None)` for an absent part, `None` for a malformed one.
fn optional<T>(text: Option<&str>, parse: fn(&str) -> Option<T>) -> Option<Option<T>> {
    text.map_or(Some(None), |text| parse(text).map(Some))
}

fn list<T: FromStr>(text: &str) -> Option<Vec<T>> {
    text.split(',').map(|value| value.parse().ok()).collect()
}

fn factor(text: &str) -> Option<Factor> {
    let mut parts = text.splitn(2, '*');
    let (name, group) = parts.next()?.split_once('/')?;
    let formats = [FloatFormat::F16, FloatFormat::Bf16, FloatFormat::F32];
    let format = formats.into_iter().find(|format| format.name() == name)?;
    Some(Factor {
        float: Float { group: group.parse().ok()?, format },
        small: optional(parts.next(), small)?,
    })
}

fn small(text: &str) -> Option<Small> {
    let (range, group) = text.split_once('/')?;
    let (min, max) = range.split_once("..")?;
    Some(Small { group: group.parse().ok()?, min: min.parse().ok()?, max: max.parse().ok()? })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_round_trips() {
        for text in [
            "block=32 bits=4 map=linear:-8 scale=f16/32",
            "block=256 bits=1 map=integers:-1,1 zero=0..3/16 scale=f32/64*-128..127/16 offset=bf16/256*0..63/32",
            "block=8 bits=2 map=floats:-1,-0,0.33333334,1 scale=f16/8",
        ] {
            assert_eq!(text.parse::<Numerics>().unwrap().to_string(), text);
        }
    }

    #[test]
    fn numerics_outside_the_limits_are_refused() {
        for text in [
            "block=32 bits=9 map=linear:0 scale=f16/32",
            "block=32 bits=8 map=linear:1 scale=f16/32",
            "block=32 bits=1 map=integers:1 scale=f16/32",
            "block=32 bits=4 map=linear:0 scale=f16/0",
            "block=32 bits=4 map=linear:0 scale=f16/2",
            "block=32 bits=4 map=linear:0 scale=f16/32*-1..255/16",
            "block=32 bits=4 map=linear:0 scale=f16/32 zero=x",
        ] {
            assert!(text.parse::<Numerics>().is_err(), "{text}");
        }
    }
}
