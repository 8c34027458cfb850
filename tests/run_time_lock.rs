//! `use_lock`, alone in its file since it holds for the whole process.

use nibblesmith::internal::{active_isa, device};
use nibblesmith::{Kernel, formats::Q8_0, use_lock};

#[derive(Kernel)]
#[kernel(weights = Q8_0, activations = i8(group = 16))]
struct Linear;

#[test]
fn a_lock_file_picks_among_compiled_tiles_and_changes_no_result() {
    let pack = || Linear::pack(&[0x2c; 20 * 2 * 34], [20, 64]).unwrap();
    let before = pack();
    let space = Linear::spec().space(active_isa().unwrap());
    let compiled = space.default_for(512).tile;
    let missing = space.tiles().iter().find(|tile| !space.default_tiles().contains(tile)).unwrap();
    let (fingerprint, device) = (Linear::spec().signature().fingerprint(), device());
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("tuned.lock");
    let entries = format!(
        "{fingerprint} 1x20x64 threads=1 {compiled}_k32\n{fingerprint} 512x20x64 threads=1 {missing}_k32"
    );
    std::fs::write(
        &path,
        format!("version 1\ndevice {} {}\n{entries}", device.microarchitecture, device.name),
    )
    .unwrap();
    use_lock(&path).unwrap();

    let after = pack();
    assert!(after.variant(1).is_tuned() && !before.variant(1).is_tuned());
    assert_eq!(after.variant(1).to_string(), format!("{compiled}_k32"));
    assert_eq!(after.variant(512), before.variant(512));
    let [old, new] = [before, after].map(|w| {
        let mut y = [0.0; 20];
        w.matmul(&[0.3; 64], &mut y).unwrap();
        y
    });
    assert_eq!(old, new);

    std::fs::write(&path, "version 1\nnonsense").unwrap();
    assert!(use_lock(&path).unwrap_err().to_string().contains("tuned.lock: line 2"));
    assert!(pack().variant(1).is_tuned());
}
