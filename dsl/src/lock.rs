//! `nibblesmith.lock`: the winners of tuning. `docs/tuning.md` has the format.

use std::collections::BTreeMap;
use std::fmt::{self, Display};
use std::path::{Path, PathBuf};
use std::str::FromStr;

use crate::cpu::variant::Variant;

/// The name of a lock file.
pub const FILE_NAME: &str = "nibblesmith.lock";

const VERSION: u32 = 1;

/// A processor, as measurements and winners are keyed.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Device {
    /// One word that processors of the same design share, such as `amd-25-1`.
    pub microarchitecture: String,
    /// The model's name: words with single spaces between them, and no `#`.
    pub name: String,
}

/// The winner for one kernel, shape and thread count.
#[derive(Clone, Debug, PartialEq)]
pub struct Entry {
    /// The kernel's fingerprint.
    pub fingerprint: String,
    /// M, N and K.
    pub shape: [usize; 3],
    /// The threads that it was timed on.
    pub threads: usize,
    /// Text, so that a variant of a later release survives a rewrite by this one.
    pub variant: String,
    /// The comment at the end of the line.
    pub note: String,
}

/// A whole lock file. Of a device's entries that match equally well, the first counts.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Lock {
    /// Each device's entries.
    pub devices: BTreeMap<Device, Vec<Entry>>,
}

impl Entry {
    /// The variant, unless this release does not know it.
    pub fn variant(&self) -> Option<Variant> {
        self.variant.parse().ok()
    }

    /// The instruction set, or the GPU back end and element type: the first word of the variant.
    pub fn set(&self) -> &str {
        self.variant.split_once('_').map_or(&self.variant, |(set, _)| set)
    }

    /// What a newer winner must share to replace this one.
    pub fn key(&self) -> (&str, [usize; 2], usize, usize, &str) {
        let [m, n, k] = self.shape;
        (&self.fingerprint, [n, k], self.threads, m, self.set())
    }
}

impl Lock {
    /// The nearest lock file in or above `folder`.
    pub fn find(folder: &Path) -> Option<PathBuf> {
        folder.ancestors().map(|folder| folder.join(FILE_NAME)).find(|path| path.is_file())
    }

    /// Reads a file. An error names it.
    pub fn read(path: &Path) -> Result<Self, String> {
        let bytes = std::fs::read(path).map_err(|error| error.to_string());
        // Only comments can hold other text than ASCII, so their encoding does not matter.
        let lock = bytes.and_then(|bytes| String::from_utf8_lossy(&bytes).parse());
        lock.map_err(|error| format!("{}: {error}", path.display()))
    }

    /// Puts `winners` in place of the device's entries for the same kernel, shape, threads and
    /// instruction set. Those that share a key keep their order.
    pub fn record(&mut self, device: &Device, winners: Vec<Entry>) {
        let entries = self.devices.entry(device.clone()).or_default();
        entries.retain(|old| winners.iter().all(|new| new.key() != old.key()));
        entries.extend(winners);
        crate::sort_by(entries, |a, b| a.key().cmp(&b.key()));
        entries.dedup();
    }

    /// The part that concerns one kernel.
    pub fn only(&self, fingerprint: &str) -> Self {
        let mut lock = self.clone();
        lock.devices.retain(|_, entries| {
            entries.retain(|entry| entry.fingerprint == fingerprint);
            !entries.is_empty()
        });
        lock
    }
}

impl Display for Lock {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        writeln!(
            f,
            "# The fastest kernel variants, written by `nibblesmith tune`. Check this file in."
        )?;
        writeln!(f, "version {VERSION}")?;
        for (device, entries) in &self.devices {
            writeln!(f, "\ndevice {} {}", device.microarchitecture, device.name)?;
            for Entry { fingerprint, shape: [m, n, k], threads, variant, note } in entries {
                write!(f, "{fingerprint} {m}x{n}x{k} threads={threads} {variant}")?;
                if !note.is_empty() {
                    write!(f, " # {}", note.replace(char::is_control, " "))?;
                }
                writeln!(f)?;
            }
        }
        Ok(())
    }
}

impl FromStr for Lock {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if text.contains('\0') {
            return Err("this is not UTF-8 text; if it is UTF-16, save it as UTF-8".into());
        }
        let mut parser = Parser::default();
        let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n");
        for (index, line) in text.split(['\n', '\r']).enumerate() {
            parser.line(line).map_err(|error| format!("line {}: {error}", index + 1))?;
        }
        Ok(parser.lock)
    }
}

#[derive(Default)]
struct Parser {
    lock: Lock,
    has_version: bool,
    device: Option<Device>,
}

impl Parser {
    fn line(&mut self, line: &str) -> Result<(), String> {
        let (content, note) = line.split_once('#').unwrap_or((line, ""));
        match content.split_whitespace().collect::<Vec<_>>()[..] {
            [] => {}
            [marker, ..] if ["<<<<<<<", "|||||||", "=======", ">>>>>>>"].contains(&marker) => {
                return Err(
                    "a merge conflict; delete its markers and keep the lines of both sides".into(),
                );
            }
            ["version", version] if version.parse() == Ok(VERSION) => self.has_version = true,
            ["version", version] => {
                return Err(format!(
                    "this release reads version {VERSION}, not `{version}`; update nibblesmith"
                ));
            }
            _ if !self.has_version => {
                return Err(format!("a lock file starts with `version {VERSION}`"));
            }
            ["device", microarchitecture, ref name @ ..] => {
                self.device = Some(Device {
                    microarchitecture: microarchitecture.into(),
                    name: name.join(" "),
                });
            }
            [fingerprint, shape, threads, variant] => {
                let sizes: Option<Vec<usize>> =
                    shape.split('x').map(|size| size.parse().ok()).collect();
                let sizes = sizes.and_then(|sizes| sizes.try_into().ok());
                let count = threads.strip_prefix("threads=").and_then(|count| count.parse().ok());
                let entry = Entry {
                    fingerprint: fingerprint.into(),
                    shape: sizes.ok_or_else(|| format!("`{shape}` is no shape; write MxNxK"))?,
                    threads: count
                        .ok_or_else(|| format!("expected `threads=COUNT`, found `{threads}`"))?,
                    variant: variant.into(),
                    note: note.replace(char::is_control, " ").trim().into(),
                };
                let device =
                    self.device.clone().ok_or("an entry needs a `device` line above it")?;
                self.lock.devices.entry(device).or_default().push(entry);
            }
            _ => {
                return Err(
                    "expected `device NAME` or `FINGERPRINT MxNxK threads=COUNT VARIANT`".into()
                );
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Version 1 as released. Every later release must read it whole.
    const VERSION_1: &str = "\
# The fastest kernel variants, written by `nibblesmith tune`. Check this file in.
version 1

device amd-25-1 AMD EPYC 7763
u4b32_i8_0badf00d 1x64x128 threads=1 avx2_1x32_direct_k4096 # Linear
u4b32_i8_0badf00d 16x64x128 threads=1 future_9x9_other

device intel-6-143 Xeon
u4b32_i8_0badf00d 1x64x128 threads=2 avx512vnni_1x16_direct_k1024
";

    #[test]
    fn version_1_round_trips_with_entries_that_this_release_does_not_know() {
        let lock: Lock = VERSION_1.parse().unwrap();
        assert_eq!(lock.to_string(), VERSION_1);
        let known = lock.devices.values().flatten().map(|entry| entry.variant().is_some());
        assert_eq!(known.collect::<Vec<_>>(), [true, false, true]);
    }

    #[test]
    fn editors_may_change_line_ends_and_spacing() {
        for end in ["\r\n", "\r", "\n\n"] {
            let edited = format!("\u{feff}{}", VERSION_1.replace('\n', end).replace(' ', " \t"));
            assert_eq!(edited.parse::<Lock>(), VERSION_1.parse());
        }
    }

    #[test]
    fn a_note_is_read_as_it_would_be_written() {
        let lock: Lock = VERSION_1.replace("Linear", "Two\twords\x07").parse().unwrap();
        assert_eq!(Ok(lock), VERSION_1.replace("Linear", "Two words").parse());
    }

    #[test]
    fn errors_name_the_line() {
        for (from, to, message) in [
            ("version 1", "version 2", "line 2: this release reads version 1, not `2`"),
            ("version 1", "", "line 4: a lock file starts with"),
            ("16x64x128", "16x64", "line 6: `16x64` is no shape"),
            ("threads=2", "2", "line 9: expected `threads=COUNT`"),
            ("device intel", "<<<<<<< HEAD\ndevice intel", "line 8: a merge conflict"),
        ] {
            let error = VERSION_1.replace(from, to).parse::<Lock>().unwrap_err();
            assert!(error.starts_with(message), "{error}");
        }
    }

    #[test]
    fn a_winner_replaces_only_its_own_key() {
        let mut lock: Lock = VERSION_1.parse().unwrap();
        let (device, entries) = lock.devices.first_key_value().unwrap();
        let winner = Entry { variant: "avx2_1x16_direct_k1024".into(), ..entries[0].clone() };
        lock.record(&device.clone(), vec![winner]);
        assert_eq!(
            lock.to_string(),
            VERSION_1.replace("avx2_1x32_direct_k4096", "avx2_1x16_direct_k1024")
        );
    }
}
