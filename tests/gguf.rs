//! The GGUF reader, on well-formed and damaged files.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::io::{self, Cursor, Read, Seek, SeekFrom};

use nibblesmith::gguf::{Array, Gguf, Value};

const F32: u32 = 0;
const Q4_0: u32 = 2;
const Q4_K: u32 = 12;
const UNKNOWN: u32 = 937;

/// Writes a file field by field, so that any field can be wrong.
#[derive(Clone)]
struct Writer(Vec<u8>);

impl Writer {
    fn new(tensors: u64, pairs: u64) -> Self {
        Self(b"GGUF".into()).u32(3).u64(tensors).u64(pairs)
    }

    fn raw(mut self, bytes: &[u8]) -> Self {
        self.0.extend(bytes);
        self
    }

    fn u32(self, value: u32) -> Self {
        self.raw(&value.to_le_bytes())
    }

    fn u64(self, value: u64) -> Self {
        self.raw(&value.to_le_bytes())
    }

    fn text(self, text: impl AsRef<[u8]>) -> Self {
        self.u64(text.as_ref().len() as u64).raw(text.as_ref())
    }

    fn key(self, key: &str, value_type: u32) -> Self {
        self.text(key).u32(value_type)
    }

    fn array(self, key: &str, element_type: u32, count: u64) -> Self {
        self.key(key, 9).u32(element_type).u64(count)
    }

    /// `dimensions` are in the file's order, K first.
    fn tensor(self, name: &str, dimensions: &[u64], type_id: u32, offset: u64) -> Self {
        let writer = self.text(name).u32(dimensions.len() as u32);
        dimensions.iter().fold(writer, |writer, &d| writer.u64(d)).u32(type_id).u64(offset)
    }

    /// Pads to `alignment`, then appends `length` copies of `byte`.
    fn data(mut self, alignment: usize, byte: u8, length: usize) -> Self {
        self.0.resize(self.0.len().next_multiple_of(alignment), 0);
        self.raw(&vec![byte; length])
    }

    fn open(self) -> Gguf<Cursor<Vec<u8>>> {
        Gguf::read(Cursor::new(self.0)).unwrap()
    }

    #[track_caller]
    fn assert_refused(self, cause: &str) {
        let message = Gguf::read(Cursor::new(self.0)).unwrap_err().to_string();
        assert!(message.contains(cause), "{message}");
    }
}

fn model() -> Writer {
    let metadata = Writer::new(3, 4).key("general.architecture", 8).text("llama");
    let metadata = metadata.key("general.alignment", 4).u32(64);
    let metadata = metadata.array("tokens", 8, 3).text("a").text("").text("ß");
    let metadata = metadata.array("nested", 9, 2).u32(0).u64(1).raw(&[7]).u32(7).u64(0);
    metadata
        .tensor("weight", &[256, 2], Q4_K, 0)
        .tensor("new", &[50, 3], UNKNOWN, 320)
        .tensor("norm", &[5], F32, 384)
        .data(64, 1, 288)
        .data(64, 2, 40)
        .data(64, 3, 20)
}

fn one_tensor(dimensions: &[u64], type_id: u32, offset: u64) -> Writer {
    Writer::new(1, 0).tensor("t", dimensions, type_id, offset).data(32, 0, 64)
}

#[test]
fn describes_and_reads_tensors() {
    let file = model();
    let model = file.clone().open();
    let described: Vec<_> =
        model.tensors().iter().map(|t| (t.name(), t.shape(), t.type_id(), t.type_name())).collect();
    let expected: [(_, &[usize], _, _); 3] = [
        ("weight", &[2, 256], Q4_K, Some("q4_k")),
        ("new", &[3, 50], UNKNOWN, None),
        ("norm", &[5], F32, Some("f32")),
    ];
    assert_eq!(described, expected);

    let padded = [vec![2; 40], vec![0; 24]].concat();
    for (name, bytes) in [("norm", vec![3; 20]), ("weight", vec![1; 288]), ("new", padded)] {
        let tensor = model.tensor(name).unwrap();
        let range = tensor.byte_range();
        assert_eq!(model.read_tensor(tensor).unwrap(), bytes);
        assert_eq!(file.0[range.start as usize..range.end as usize], bytes);
    }
    assert_eq!(model.tensor("absent"), None);
}

#[test]
fn an_unknown_type_reaches_to_the_next_data_or_the_end() {
    let file = Writer::new(4, 0)
        .tensor("last", &[9], UNKNOWN, 64)
        .tensor("first", &[9], u32::MAX, 0)
        .tensor("empty", &[0, 7], UNKNOWN, 0)
        .tensor("scalar", &[], F32, 32);
    let model = file.data(32, 0, 75).open();
    let sizes: Vec<_> = model.tensors().iter().map(|t| t.byte_range().count()).collect();
    assert_eq!(sizes, [11, 32, 0, 4]);
}

#[test]
fn the_type_of_a_fork_is_known_by_its_id_and_its_size() {
    let described = |dimensions: &[u64], id, room: usize| {
        let file = Writer::new(2, 0).tensor("t", dimensions, id, 0);
        let model = file.tensor("next", &[1], F32, room as u64).data(32, 0, room + 4).open();
        (model.tensors()[0].type_name(), model.tensors()[0].byte_range().count())
    };
    // Each row of each expert has a header.
    assert_eq!(described(&[512, 3, 2], 144, 1664), (Some("iq4_ks"), 6 * (4 + 2 * 136)));
    assert_eq!(described(&[1024, 8], 142, 2176), (Some("pq2_0"), 2176));
    // ik_llama.cpp's retired IQ2_TN had that id.
    assert_eq!(described(&[1024, 8], 142, 2080), (None, 2080));
    assert_eq!(described(&[1024, 8], 142, 2208), (None, 2208));
    assert_eq!(described(&[50, 3], 137, 64), (None, 64));
    assert_eq!(described(&[256, 4], 339, 576), (Some("iq4_k_r4"), 576));
}

#[test]
fn reads_every_value_type_alone_and_in_arrays() {
    macro_rules! number {
        ($id:literal, $variant:ident, $value:expr) => {
            (
                $id,
                $value.to_le_bytes().to_vec(),
                Value::$variant($value),
                Array::$variant(vec![$value; 2]),
            )
        };
    }
    let text = Writer(Vec::new()).text(b"a\xff").0;
    let replaced = String::from("a\u{fffd}");
    for (id, bytes, value, array) in [
        number!(0, U8, 200u8),
        number!(1, I8, -2i8),
        number!(2, U16, 60000u16),
        number!(3, I16, -300i16),
        number!(4, U32, 70000u32),
        number!(5, I32, -70000i32),
        number!(6, F32, 0.1f32),
        (7, vec![1], Value::Bool(true), Array::Bool(vec![true; 2])),
        (8, text, Value::String(replaced.clone()), Array::String(vec![replaced; 2])),
        number!(10, U64, u64::MAX - 1),
        number!(11, I64, i64::MIN),
        number!(12, F64, 0.1f64),
    ] {
        let file = Writer::new(0, 2).array("two", id, 2).raw(&bytes).raw(&bytes);
        let model = file.key("one", id).raw(&bytes).open();
        let metadata: Vec<_> = model.metadata().collect();
        assert_eq!(metadata, [("one", &value), ("two", &Value::Array(array))]);
    }
    let nested = Array::Array(vec![Array::U8(vec![7]), Array::Bool(vec![])]);
    assert_eq!(model().open().value("nested"), Some(&Value::Array(nested)));
}

#[test]
fn values_convert_to_their_own_kind_if_they_fit() {
    assert_eq!(u64::try_from(&Value::I16(30)).unwrap(), 30);
    assert_eq!(i64::try_from(&Value::I8(-1)).unwrap(), -1);
    assert_eq!(f64::try_from(&Value::F32(0.5)).unwrap(), 0.5);
    for value in [Value::I16(-1), Value::U64(1 << 32), Value::F32(2.0), Value::Bool(true)] {
        let message = u32::try_from(&value).unwrap_err().to_string();
        assert_eq!(message, format!("expected a u32, found {value:?}"));
    }

    let model = model().open();
    assert_eq!(model.get::<&str>("general.architecture").unwrap(), "llama");
    assert_eq!(model.get::<&[String]>("tokens").unwrap(), ["a", "", "ß"]);
    let refusal = |key| model.get::<usize>(key).unwrap_err().to_string();
    assert_eq!(refusal("tokens"), r#""tokens": expected a usize, found a list"#);
    assert_eq!(refusal("layers"), r#"the metadata has no "layers""#);
}

#[test]
fn accepts_only_little_endian_versions_2_and_3() {
    let with_version = |version| Writer(b"GGUF".into()).u32(version).u64(0).u64(0);
    assert!(with_version(2).open().tensors().is_empty());
    with_version(1).assert_refused("version 1 is not supported");
    with_version(4).assert_refused("version 4 is not supported");
    with_version(3u32.swap_bytes()).assert_refused("big-endian");
}

#[test]
fn says_what_was_passed_instead_of_a_model() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("model.gguf");
    let refusal = |path| Gguf::open(path).unwrap_err().to_string();
    assert!(refusal(folder.path()).contains("a folder"));
    assert!(refusal(&path).contains("model.gguf: "));
    for (content, cause) in [
        ("", "model.gguf: the file is empty"),
        ("version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        ("<!DOCTYPE html>", "it starts with \"<!DO\""),
    ] {
        std::fs::write(&path, content).unwrap();
        assert!(refusal(&path).contains(cause), "{}", refusal(&path));
    }
}

#[test]
fn refuses_malformed_metadata() {
    let pair = || Writer::new(0, 1);
    pair().key("k", 13).u64(0).assert_refused("\"k\": its value type is 13");
    pair().array("k", 99, 0).assert_refused("its value type is 99");
    pair().key("k", 7).raw(&[2]).assert_refused("is 2, not 0 or 1");
    pair().key("", 4).u32(0).assert_refused("has 0 bytes");
    pair().text(b"\xff").u32(4).u32(0).assert_refused("not UTF-8");
    pair().array("k", 10, 1 << 61).assert_refused("2305843009213693952 elements at byte 49");
    pair().key("general.alignment", 4).u32(0).assert_refused("0, not a power of two");
    pair().key("general.alignment", 4).u32(48).assert_refused("48, not a power of two");
    pair().key("general.alignment", 8).text("32").assert_refused("not a u32");
    Writer::new(0, 2).key("k", 4).u32(1).key("k", 4).u32(1).assert_refused("have the key \"k\"");
    let deep = (0..100_000).fold(pair().key("k", 9), |file, _| file.u32(9).u64(1));
    deep.assert_refused("nest more than 8 deep");
}

#[test]
fn refuses_malformed_tensors() {
    one_tensor(&[1; 9], F32, 0).assert_refused("9 dimensions");
    one_tensor(&[1 << 32, 1 << 32], F32, 0).assert_refused("too large");
    one_tensor(&[0, 1 << 40, 1 << 40], UNKNOWN, 0).assert_refused("too large");
    one_tensor(&[1 << 62], F32, 0).assert_refused("too large");
    one_tensor(&[16, 2], Q4_0, 0).assert_refused("16 is not a multiple of q4_0's block length 32");
    one_tensor(&[1], F32, 4).assert_refused("offset 4 is not a multiple of the alignment 32");
    one_tensor(&[17], F32, 0).assert_refused("needs a file of 132 bytes, but this one has 128");
    one_tensor(&[16], F32, u64::MAX - 31).assert_refused("18446744073709551712 bytes");
    one_tensor(&[1], UNKNOWN, 64).assert_refused("truncated");

    let first = || Writer::new(2, 0).tensor("a", &[9], F32, 0);
    first().tensor("a", &[1], F32, 64).data(32, 0, 96).assert_refused("are named \"a\"");
    first().tensor("b", &[1], F32, 32).data(32, 0, 96).assert_refused("inside tensor \"a\"");
}

#[test]
fn refuses_a_file_cut_at_any_byte() {
    let whole = model().0;
    for length in 1..whole.len() {
        Writer(whole[..length].into()).assert_refused("truncated");
    }
}

#[test]
fn refuses_tensors_that_it_cannot_read_whole() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let bytes = model().0;
    std::fs::write(&file, &bytes).unwrap();
    let model = Gguf::open(&file).unwrap();
    file.as_file().set_len(bytes.len() as u64 - 1).unwrap();
    let error = model.read_tensor(model.tensor("norm").unwrap()).unwrap_err();
    assert!(error.to_string().contains("19 of its 20 bytes"), "{error}");

    let other = one_tensor(&[1], F32, 0).open();
    let error = model.read_tensor(&other.tensors()[0]).unwrap_err();
    assert!(error.to_string().contains("another file"), "{error}");
}

#[test]
fn mutated_files_are_refused_or_consistent() {
    let whole = model().0;
    let header_length = model().open().tensors()[0].byte_range().start as usize;
    let mut random = fastrand::Rng::with_seed(1);
    let mut accepted = 0;
    for _ in 0..20_000 {
        let mut bytes = whole.clone();
        for _ in 0..random.usize(1..4) {
            let at = random.usize(..header_length);
            match random.u8(..3) {
                0 => bytes[at] ^= 1 << random.u8(..8),
                1 => bytes[at] = random.u8(..),
                _ => bytes[at..at + 8].fill([0, 0xff][random.usize(..2)]),
            }
        }
        let (result, allocated) = count_allocation(|| Gguf::read(Cursor::new(&bytes)));
        assert!(allocated < 64 << 10, "{allocated} bytes");
        let Ok(model) = result else { continue };
        accepted += 1;
        for tensor in model.tensors() {
            assert_eq!(model.read_tensor(tensor).unwrap().len(), tensor.byte_range().count());
        }
    }
    assert!((100..19_000).contains(&accepted), "{accepted} accepted");
}

#[test]
fn corrupt_lengths_in_a_huge_file_allocate_little() {
    let pair = || Writer::new(0, 1);
    let mut headers = vec![];
    for length in [u64::MAX, 1 << 40, 1 << 30] {
        headers.push(pair().key("k", 8).u64(length));
        headers.push(pair().array("k", 0, length));
    }
    // The small counts are within every limit, and only the first item gives them away.
    for count in [u64::MAX, 1 << 30, 1 << 22] {
        headers.extend([Writer::new(count, 0), Writer::new(0, count), pair().u64(count)]);
        headers.extend([7, 8, 9].map(|element_type| pair().array("k", element_type, count)));
    }
    for (case, header) in headers.into_iter().enumerate() {
        let (result, allocated) = count_allocation(|| Gguf::read(HugeFile::new(header)));
        assert!(result.is_err(), "case {case}");
        assert!(allocated < 64 << 10, "case {case}: {allocated} bytes");
    }
}

#[test]
#[cfg(target_pointer_width = "64")]
fn offsets_pass_four_gigabytes() {
    let header = Writer::new(2, 0).tensor("a", &[1 << 16, 1 << 15], F32, 0);
    let model = Gguf::read(HugeFile::new(header.tensor("b", &[1], F32, 1 << 33))).unwrap();
    assert_eq!(model.tensors()[0].byte_range(), 128..128 + (1 << 33));
    assert_eq!(model.read_tensor(&model.tensors()[1]).unwrap(), [HugeFile::FILLER; 4]);
}

/// A header followed by filler, 16 GiB in all.
struct HugeFile {
    header: Vec<u8>,
    position: u64,
}

impl HugeFile {
    const FILLER: u8 = 0x55;

    fn new(header: Writer) -> Self {
        Self { header: header.0, position: 0 }
    }
}

impl Read for HugeFile {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let header = self.header.get(self.position as usize..).unwrap_or_default();
        let length = header.chain(io::repeat(Self::FILLER)).read(buffer)?;
        self.position += length as u64;
        Ok(length)
    }
}

impl Seek for HugeFile {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        self.position = match to {
            SeekFrom::Start(position) => position,
            SeekFrom::End(step) => (16u64 << 30).saturating_add_signed(step),
            SeekFrom::Current(step) => self.position.saturating_add_signed(step),
        };
        Ok(self.position)
    }
}

thread_local! {
    static ALLOCATED: Cell<usize> = const { Cell::new(0) };
}

/// Returns the result of `work`, and the bytes that it asked the allocator for.
fn count_allocation<T>(work: impl FnOnce() -> T) -> (T, usize) {
    ALLOCATED.set(0);
    (work(), ALLOCATED.get())
}

struct CountingAllocator;

#[global_allocator]
static ALLOCATOR: CountingAllocator = CountingAllocator;

// SAFETY: every request goes to the system's allocator unchanged.
unsafe impl GlobalAlloc for CountingAllocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATED.set(ALLOCATED.get().saturating_add(layout.size()));
        // SAFETY: the caller's guarantees are the ones that `System` needs.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: `alloc` had the pointer from `System`.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[test]
fn messages_cut_a_name_that_a_corrupt_length_made_long() {
    let name = "ß\0".repeat(20_000);
    for file in [
        Writer::new(0, 1).key(&name, 99).u64(0),
        Writer::new(0, 2).key(&name, 4).u32(0).key(&name, 4).u32(0),
        Writer::new(1, 0).tensor(&name, &[1; 9], F32, 0),
        Writer::new(1, 0).tensor(&name, &[8], F32, 0),
    ] {
        let message = Gguf::read(Cursor::new(file.0)).unwrap_err().to_string();
        assert!(message.len() < 500 && message.contains("... (60000 bytes)"), "{message}");
    }
}

#[test]
fn the_kind_of_an_error_tells_a_missing_file_from_a_damaged_one_and_a_newer_one() {
    use nibblesmith::ErrorKind;

    let kind = |bytes: &[u8]| Gguf::read(std::io::Cursor::new(bytes)).unwrap_err().kind();
    assert_eq!(Gguf::open("no such file.gguf").unwrap_err().kind(), ErrorKind::Io);
    assert_eq!(kind(b"GGUF\x03\0\0\0\x01"), ErrorKind::InvalidFile);
    assert_eq!(kind(b"GGUF\x09\0\0\0"), ErrorKind::Unsupported);
}
