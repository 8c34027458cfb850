use std::ops::Range;

/// Those in `NIBBLESMITH_TEST_SEEDS`, or else `usual`.
pub fn seeds(usual: Range<u64>) -> Range<u64> {
    let Ok(seeds) = std::env::var("NIBBLESMITH_TEST_SEEDS") else { return usual };
    let (first, end) = seeds.split_once("..").expect("a range of seeds");
    first.parse().unwrap()..end.parse().unwrap()
}
