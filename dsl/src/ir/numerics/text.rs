//! Numerics as one line of text, in which they travel from a scheme to its kernels, the
//! runtime and the tuner: `block=256 bits=4 map=linear:0 scale=f16/256*0..63/32`.

use std::fmt::{self, Display};
use std::str::FromStr;

use super::{Decoding, Factor, Float, FloatFormat, Gain, Map, Numerics, Small};

impl Display for Numerics {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "block={} bits={} map=", self.block, self.code_bits)?;
        match &self.map {
            Map::Linear(lowest) => write!(f, "linear:{lowest}"),
            Map::Integers(levels) => write!(f, "integers:{}", join(levels)),
            Map::Floats(levels) => write!(f, "floats:{}", join(levels)),
            Map::Given => write!(f, "given"),
            Map::Rows => write!(f, "rows"),
            Map::Computed => write!(f, "computed"),
            Map::Plain(format) => write!(f, "plain:{}", format.name()),
        }?;
        if let Some(zero) = self.zero {
            write!(f, " zero={zero}")?;
        }
        if let Some(zero) = self.float_zero {
            write!(f, " float_zero={zero}")?;
        }
        write!(f, " scale={}", self.scale)?;
        match self.gain {
            Gain::One => Ok(()),
            Gain::Fixed(gain) => write!(f, " gain={gain}"),
            Gain::Given => write!(f, " gain=given"),
        }?;
        if let Some(offset) = self.offset {
            write!(f, " offset={offset}")?;
        }
        if self.repeats {
            write!(f, " repeats")?;
        }
        write!(f, "{}", self.decoding)
    }
}

impl Display for Float {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}/{}", self.format.name(), self.group)
    }
}

impl Display for Factor {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}", self.float)?;
        self.small.map_or(Ok(()), |small| write!(f, "*{small}"))
    }
}

impl Display for Small {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let step = if self.step == 1 { String::new() } else { format!(":{}", self.step) };
        write!(f, "{}..{}{step}/{}", self.min, self.max, self.group)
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
    let map = part("map")?;
    Some(Numerics {
        block: part("block")?.parse().ok()?,
        code_bits: part("bits")?.parse().ok()?,
        map: match map.split_once(':').unwrap_or((map, "")) {
            ("linear", lowest) => Map::Linear(lowest.parse().ok()?),
            ("integers", levels) => Map::Integers(list(levels)?),
            ("floats", levels) => Map::Floats(list(levels)?),
            ("given", "") => Map::Given,
            ("rows", "") => Map::Rows,
            ("computed", "") => Map::Computed,
            ("plain", name) => Map::Plain(format(name)?),
            _ => return None,
        },
        decoding: Decoding::parse(text)?,
        float_zero: optional(part("float_zero"), float)?,
        gain: match part("gain") {
            None => Gain::One,
            Some("given") => Gain::Given,
            Some(gain) => Gain::Fixed(gain.parse().ok()?),
        },
        repeats: text.split(' ').any(|word| word == "repeats"),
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
    Some(Factor { float: float(parts.next()?)?, small: optional(parts.next(), small)? })
}

fn float(text: &str) -> Option<Float> {
    let (name, group) = text.split_once('/')?;
    Some(Float { group: group.parse().ok()?, format: format(name)? })
}

fn format(name: &str) -> Option<FloatFormat> {
    use FloatFormat::{Bf16, E4m3, F16, F32, Given};
    [F16, Bf16, F32, E4m3, Given].into_iter().find(|format| format.name() == name)
}

fn small(text: &str) -> Option<Small> {
    let (range, group) = text.split_once('/')?;
    let (range, step) = range.split_once(':').unwrap_or((range, "1"));
    let (min, max) = range.split_once("..")?;
    let (min, max, step) = (min.parse().ok()?, max.parse().ok()?, step.parse().ok()?);
    Some(Small { group: group.parse().ok()?, min, max, step })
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
            "block=32 bits=4 map=given float_zero=given/32 scale=e4m3/32 gain=given repeats",
            "block=32 bits=16 map=plain:bf16 scale=f32/32",
            "block=64 bits=8 map=linear:-126 scale=f16/32 states=13/4 hash=and,times,s,3/5,3f3f3f3f sum=signed:126",
            "block=32 bits=32 map=computed scale=f16/32 states=16/64:0:2,4,8,16,32: hash=xor,s,right,s,3 sum=bytes:-9",
            "block=8 bits=6 map=linear:0 scale=f16/8*1..31:2/4 gain=0.125 book=4:1:1:01101001 book=4:1:5:001f0203040a0607",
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
            "block=32 bits=4 map=linear:0 scale=f16/32*0..7:2/16",
            "block=32 bits=4 map=linear:0 scale=f16/16 repeats",
            "block=32 bits=4 map=linear:0 scale=given/32",
            "block=32 bits=16 map=plain:f32 scale=f32/32",
            "block=32 bits=2 map=linear:0 scale=f16/32 book=4:1:1:01101001",
            "block=32 bits=1 map=linear:0 scale=f16/32 book=4:1:1:0110100",
            "block=32 bits=32 map=computed scale=f16/32",
            "block=32 bits=8 map=linear:0 scale=f16/32 states=16/8 hash=times,s,3 sum=code",
            "block=32 bits=7 map=linear:0 scale=f16/32 states=8/8 hash=s sum=code",
            "block=32 bits=32 map=computed scale=f16/32 states=16/8 hash=s sum=halves",
            "block=32 bits=32 map=computed scale=f16/32 states=16/8 hash=left,s,20 sum=bytes:0",
            "block=32 bits=32 map=computed scale=f16/32 states=16/64:0:2,2,8,16,32: hash=s sum=bytes:0",
        ] {
            assert!(text.parse::<Numerics>().is_err(), "{text}");
        }
    }
}
