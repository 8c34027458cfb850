//! The cache of compiled CUDA, and compiling ahead. Each start is a child process on the emulator.
#![cfg(unix)]

#[path = "cuda/emulator/mod.rs"]
mod emulator;

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, SystemTime};

use anyhow::Result;
use nibblesmith::cuda::cudarc::driver::CudaSlice;
use nibblesmith::cuda::cudarc::driver::sys::{CUgraphInstantiate_flags, CUstreamCaptureMode};
use nibblesmith::cuda::{self, Context};
use nibblesmith::{Kernel, formats::Q4_0, gpu::Fused};
use nibblesmith_check::skip;

#[derive(Kernel)]
#[kernel(weights = Q4_0, backends = cuda)]
struct Linear;

const CHILD: &str = "NIBBLESMITH_TEST_CHILD";
const ROWS: usize = 2;
/// A product for each number of rows, a gated one, one of experts, and a source of the engine's own.
const PROGRAMS: usize = ROWS + 3;

/// An engine's start: it compiles ahead, captures a graph at once, and checks what that computes.
fn start() -> Result<usize> {
    let device = cuda::open(0)?;
    // SAFETY: this process has one stream.
    unsafe { device.disable_event_tracking() };
    let stream = device.new_stream()?;
    let mut gpu = Context::new(stream.clone())?;
    let twos = [&[0x00, 0x3c][..], &[0xaa; 16]].concat();
    let w = gpu.pack::<Linear>(&twos, [1, 32])?;
    let (x, mut y) = (stream.clone_htod(&[1f32; ROWS * 32])?, stream.alloc_zeros::<f32>(ROWS + 2)?);
    let experts = gpu.pack_experts::<Linear>("q4_0", &twos.repeat(2), [2, 1, 32])?;
    let (choice, row) = (stream.clone_htod(&[1u32])?, x.slice(..32));
    let forward = |gpu: &mut Context, y: &mut CudaSlice<f32>| {
        (1..=ROWS).try_for_each(|m| gpu.matmul(&w, &x.slice(..m * 32), &mut y.slice_mut(..m)))?;
        let side = || (&w, Fused::none());
        gpu.matmul_gated(&row, side(), side(), &mut y.slice_mut(ROWS..ROWS + 1))?;
        gpu.matmul_experts(&experts, &choice, &row, &mut y.slice_mut(ROWS + 1..))
    };

    // A dry run that ends badly leaves a context that launches.
    assert!(gpu.compile_ahead(|gpu| gpu.matmul(&w, &x.slice(..31), &mut y)).is_err());
    let unwind = |_: &mut Context| -> Result<()> { std::panic::resume_unwind(Box::new(())) };
    assert!(catch_unwind(AssertUnwindSafe(|| gpu.compile_ahead(unwind))).is_err());
    assert!(!gpu.is_dry_run());

    gpu.compile_ahead(|gpu| {
        gpu.compile_ahead(|gpu| forward(gpu, &mut y))?;
        assert!(gpu.is_dry_run() && gpu.programs_compiled() == 0);
        forward(gpu, &mut y)
    })?;
    assert_eq!(stream.clone_dtoh(&y)?, [0.0; ROWS + 2]);
    gpu.compile("extern \"C\" __global__ void own(int* y) { *y = 1; }")?.load_function("own")?;
    assert!(gpu.compile("\0").is_err());

    let compiled = gpu.programs_compiled();
    stream.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)?;
    forward(&mut gpu, &mut y)?;
    stream.end_capture(CUgraphInstantiate_flags(0))?.expect("calls were captured").launch()?;
    assert_eq!(stream.clone_dtoh(&y)?, [64.0, 64.0, 64.0 * 64.0, 64.0]);
    assert_eq!(gpu.programs_compiled(), compiled);
    Ok(compiled)
}

/// As a child, it is the start of which all these tests read the output.
#[test]
fn a_start_fills_the_users_cache_and_the_second_compiles_nothing() {
    if std::env::var_os(CHILD).is_some() {
        return match start() {
            Ok(count) => println!("compiled {count}."),
            Err(error) => println!("refused: {error}"),
        };
    }
    let Some(home) = Home::new() else { return };
    home.expect(&[], PROGRAMS);
    // Writing an entry again would give it another inode.
    let inodes = || Vec::from_iter(home.entries().iter().map(|it| it.metadata().unwrap().ino()));
    let before = inodes();
    assert_eq!(before.len(), PROGRAMS);
    home.expect(&[], 0);
    assert_eq!(inodes(), before);
    // The emulator's code is source, which only its own version of NVRTC can find.
    assert!(home.entries().iter().all(|it| it.to_string_lossy().contains(".sm_90.nvrtc13.999.")));

    for count in [PROGRAMS, 0] {
        home.expect(&[("NIBBLESMITH_EMULATOR_FAULT", "future_gpu")], count);
    }
}

/// A user's home folder.
struct Home {
    folder: tempfile::TempDir,
    emulator: PathBuf,
}

impl Home {
    fn new() -> Option<Self> {
        let emulator = emulator::folder().map_err(skip).ok()?;
        Some(Self { folder: tempfile::tempdir().unwrap(), emulator })
    }

    fn start(&self, variables: &[(&str, &str)]) -> String {
        let mut child = Command::new(std::env::current_exe().unwrap());
        child.args(["a_start_fills_the_users_cache", "--nocapture"]).current_dir(&self.folder);
        child.env_remove("NIBBLESMITH_CACHE").env_remove("XDG_CACHE_HOME").env(CHILD, "1");
        child.env("HOME", self.folder.path()).env("LD_LIBRARY_PATH", &self.emulator);
        let output = child.envs(variables.iter().copied()).output().unwrap();
        String::from_utf8([output.stdout, output.stderr].concat()).unwrap()
    }

    #[track_caller]
    fn expect(&self, variables: &[(&str, &str)], compiled: usize) {
        let printed = self.start(variables);
        assert!(printed.contains(&format!("compiled {compiled}.")), "{printed}");
    }

    fn cubins(&self) -> PathBuf {
        self.folder.path().join(".cache/nibblesmith/cubins")
    }

    fn entries(&self) -> Vec<PathBuf> {
        let paths = fs::read_dir(self.cubins()).unwrap().map(|file| file.unwrap().path());
        let mut files = Vec::from_iter(paths.filter(|path| path.is_file()));
        files.sort();
        files
    }
}

#[test]
fn a_damaged_entry_is_compiled_again() {
    let Some(home) = Home::new() else { return };
    home.expect(&[], PROGRAMS);
    let [entry, other, ..] = &home.entries()[..] else { panic!("entries are missing") };
    let checksum = |entry: &Path| home.cubins().join("checksums").join(entry.file_name().unwrap());
    let whole = fs::read(entry).unwrap();
    let mut flipped = whole.clone();
    flipped[whole.len() / 2] ^= 1;
    let damages: [&dyn Fn() -> std::io::Result<()>; 5] = [
        &|| fs::write(entry, []),
        &|| fs::write(entry, &whole[..whole.len() / 2]),
        &|| fs::write(entry, &flipped),
        &|| fs::remove_file(checksum(entry)),
        &|| fs::copy(other, entry).and(fs::copy(checksum(other), checksum(entry))).map(drop),
    ];
    for damage in damages {
        damage().unwrap();
        home.expect(&[], 1);
        assert!(fs::read(entry).unwrap() == whole);
    }
}

#[test]
fn processes_share_a_cache() {
    let Some(home) = Home::new() else { return };
    std::thread::scope(|scope| {
        for child in [(); 4].map(|()| scope.spawn(|| home.start(&[]))) {
            let printed = child.join().unwrap();
            assert!(printed.contains("compiled "), "{printed}");
        }
    });
    assert_eq!(home.entries().len(), PROGRAMS);
    home.expect(&[], 0);
}

#[test]
fn the_variable_moves_the_cache_or_switches_it_off() {
    let Some(home) = Home::new() else { return };
    home.expect(&[("NIBBLESMITH_CACHE", "off")], PROGRAMS);
    let printed = home.start(&[("NIBBLESMITH_CACHE", "0")]);
    assert!(printed.contains("refused: NIBBLESMITH_CACHE is `0`, not `off` or"), "{printed}");
    assert_eq!(fs::read_dir(&home.folder).unwrap().count(), 0);

    let moved = home.folder.path().join("moved");
    for count in [PROGRAMS, 0] {
        home.expect(&[("NIBBLESMITH_CACHE", moved.to_str().unwrap())], count);
    }
    assert!(!home.cubins().exists());
}

/// Permissions do not bind root, so other files stand in the way.
#[test]
fn a_cache_that_cannot_be_written_only_costs_time() {
    let Some(home) = Home::new() else { return };
    home.expect(&[("NIBBLESMITH_CACHE", "/dev/null/cache")], PROGRAMS);
    home.expect(&[], PROGRAMS);
    let blocked = home.entries().swap_remove(0);
    fs::remove_file(&blocked).unwrap();
    fs::create_dir(&blocked).unwrap();
    home.expect(&[], 1);
    assert_eq!(home.entries().len(), PROGRAMS - 1, "a draft is left");
}

#[test]
fn the_least_recently_used_entries_make_room() {
    let Some(home) = Home::new() else { return };
    home.expect(&[], PROGRAMS);
    let days_ago = |days: u64| SystemTime::now() - Duration::from_secs(days * 86400);
    let used = home.entries();
    for entry in &used {
        File::open(entry).unwrap().set_modified(days_ago(9)).unwrap();
    }
    // They are sparse, and take no room on the disk.
    let names = [("newer.nvrtc12.0.cubin", 1), ("older.nvrtc12.0.cubin", 2), ("not ours", 3)];
    let fillers = names.map(|(name, days)| {
        let file = File::create(home.cubins().join(name)).unwrap();
        file.set_len(200 << 20).and_then(|()| file.set_modified(days_ago(days))).unwrap();
        home.cubins().join(name)
    });
    home.expect(&[], 0);
    fs::remove_file(&used[0]).unwrap();
    home.expect(&[], 1);
    assert_eq!(fillers.map(|path| path.exists()), [true, false, true]);
    assert!(used.iter().all(|entry| entry.exists()));
}
