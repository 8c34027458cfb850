//! The memory limit of this process's control group, as containers, systemd and Slurm set it.

use std::fs;
use std::path::Path;

/// In bytes. `None` if there is none, or this is not Linux.
pub fn memory_limit() -> Option<u64> {
    let read = |path| Some(String::from_utf8_lossy(&fs::read(path).ok()?).into_owned());
    least_limit(&read("/proc/self/cgroup")?, &read("/proc/self/mountinfo")?)
}

/// The least memory limit of this cgroup and its ancestors. The arguments are the files of those names.
fn least_limit(cgroup: &str, mountinfo: &str) -> Option<u64> {
    let has_memory = |list: &str| list.split(',').any(|name| name == "memory");
    let limit_under = |mount: &str| {
        let (place, file_system) = mount.split_once(" - ")?;
        let [_, _, _, root, top, ..] = Vec::from_iter(place.split(' '))[..] else { return None };
        let (is_v2, file) = match Vec::from_iter(file_system.split(' '))[..] {
            ["cgroup2", ..] => (true, "memory.max"),
            ["cgroup", _, options] if has_memory(options) => (false, "memory.limit_in_bytes"),
            _ => return None,
        };
        let group = cgroup.lines().find_map(|line| {
            let (controllers, group) = line.split_once(':')?.1.split_once(':')?;
            (if is_v2 { controllers.is_empty() } else { has_memory(controllers) }).then_some(group)
        })?;
        // A container has only its own part of the tree mounted.
        let levels = Path::new(group).strip_prefix(root).ok()?.ancestors();
        let limit = |level| fs::read_to_string(Path::new(top).join(level).join(file)).ok();
        levels.filter_map(|level| limit(level)?.trim().parse().ok()).min()
    };
    mountinfo.lines().filter_map(limit_under).min()
}

#[cfg(all(test, unix))]
#[test]
fn a_limit_on_any_level_counts_in_both_versions() {
    for (kind, controllers, file, unlimited) in [
        ("cgroup2 cgroup2 rw", "", "memory.max", "max"),
        ("cgroup cgroup rw,memory", "memory", "memory.limit_in_bytes", "9223372036854771712"),
    ] {
        let top = tempfile::tempdir().unwrap();
        for (level, limit) in [("", "9000"), ("job", "4096"), ("job/step", unlimited), ("b", "1")] {
            fs::create_dir_all(top.path().join(level)).unwrap();
            fs::write(top.path().join(level).join(file), format!("{limit}\n")).unwrap();
        }
        let limit = |root: &str, group: &str| {
            let mount = format!("40 36 0:36 {root} {} rw shared:9 - {kind}", top.path().display());
            least_limit(&format!("1:cpu:/b\n4:{controllers}:{group}\n"), &mount)
        };
        assert_eq!(limit("/", "/job/step"), Some(4096));
        assert_eq!(limit("/docker/1", "/docker/1/job/step"), Some(4096));
        assert_eq!(limit("/", "/"), Some(9000));
    }
}
