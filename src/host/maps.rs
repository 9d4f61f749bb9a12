//! The executable mappings in `/proc/PID/maps`.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::ops::ControlFlow;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use crate::model::{Device, FileId, Inode, Mapping};

fn is_executable(line: &[u8]) -> bool {
    let permissions = line.split(|byte| *byte == b' ').nth(1);
    permissions.is_some_and(|permissions| permissions.contains(&b'x'))
}

/// The path is bytes, and may hold spaces.
fn parse(line: &[u8]) -> Option<Mapping> {
    let line = line.strip_suffix(b"\n").unwrap_or(line);
    let mut fields = line.splitn(6, |byte| *byte == b' ');
    let mut field = || std::str::from_utf8(fields.next()?).ok();
    let hex = |digits| u64::from_str_radix(digits, 16).ok();
    let (start, end) = field()?.split_once('-')?;
    let _permissions = field()?;
    let offset = hex(field()?)?;
    let (major, minor) = field()?.split_once(':')?;
    let inode = Inode {
        device: Device {
            major: u32::from_str_radix(major, 16).ok()?,
            minor: u32::from_str_radix(minor, 16).ok()?,
        },
        number: field()?.parse().ok()?,
        generation: None,
    };
    let path = OsStr::from_bytes(fields.next().unwrap_or_default().trim_ascii_start()).into();
    Some(Mapping {
        start: hex(start)?,
        end: hex(end)?,
        offset,
        path,
        file: FileId::Inode(inode),
    })
}

/// Servers copy their code onto huge pages, and put those where it was. Anonymous memory between two parts of one
/// loaded file is such a copy, and this gives the mapping that it replaced.
fn moved_code(anonymous: &Mapping, line_before: &[u8], line_after: &[u8]) -> Option<Mapping> {
    let before = parse(line_before).filter(|before| !before.is_anonymous())?;
    let after = parse(line_after)?;
    if before.file != after.file || before.offset >= after.offset {
        return None;
    }
    let by_before = before
        .offset
        .checked_add(anonymous.start.checked_sub(before.start)?)?;
    let by_after = after
        .offset
        .checked_sub(after.start.checked_sub(anonymous.start)?);
    // Segments may lie further apart in memory than in the file, so only code says where other code lay.
    let offset = if before.end == anonymous.start && is_executable(line_before) {
        by_before
    } else if after.start == anonymous.end && is_executable(line_after) {
        by_after?
    } else {
        let fills_the_gap = before.end == anonymous.start && after.start == anonymous.end;
        by_after.filter(|by_after| fills_the_gap && *by_after == by_before)?
    };
    Some(Mapping {
        start: anonymous.start,
        end: anonymous.end,
        offset,
        ..before
    })
}

/// How much of a `maps` file was read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MapsRead {
    pub bytes: u64,
    pub is_whole: bool,
}

pub(super) fn read_maps(
    path: &Path,
    text_limit: u64,
    mut each: impl FnMut(Mapping) -> ControlFlow<()>,
) -> io::Result<MapsRead> {
    let mut reader = BufReader::new(File::open(path)?);
    // A line, with the one before it and the one after.
    let mut lines = [const { Vec::new() }; 3];
    let mut bytes = reader.read_until(b'\n', &mut lines[2])? as u64;
    while bytes <= text_limit {
        lines.rotate_left(1);
        let [before, line, after] = &mut lines;
        if line.is_empty() {
            return Ok(MapsRead {
                bytes,
                is_whole: true,
            });
        }
        after.clear();
        bytes += reader.read_until(b'\n', after)? as u64;
        if is_executable(line)
            && let Some(mut mapping) = parse(line)
        {
            if mapping.is_anonymous() {
                mapping = moved_code(&mapping, before, after).unwrap_or(mapping);
            }
            if each(mapping).is_break() {
                break;
            }
        }
    }
    Ok(MapsRead {
        bytes,
        is_whole: false,
    })
}

pub(super) fn all_mappings(path: &Path) -> io::Result<Vec<Mapping>> {
    let mut mappings = Vec::new();
    read_maps(path, u64::MAX, |mapping| {
        mappings.push(mapping);
        ControlFlow::Continue(())
    })?;
    Ok(mappings)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn anonymous_code_is_a_files_only_between_two_parts_of_one_load_of_it() {
        let anonymous = parse(b"3000-5000 r-xp 0 00:00 0 /anon_hugepage (deleted)").unwrap();
        for (before, after, offset) in [
            (
                "2000-3000 r-xp 1000 8:1 7",
                "9000-a000 rw-p 6000 8:1 7",
                Some(0x2000),
            ),
            (
                "1000-2000 r--p 0 8:1 7",
                "5000-6000 r-xp 3000 8:1 7",
                Some(0x1000),
            ),
            (
                "2000-3000 r--p 0 8:1 7",
                "5000-6000 r--p 3000 8:1 7",
                Some(0x1000),
            ),
            ("2000-3000 r--p 0 8:1 7", "5000-6000 r--p 2000 8:1 7", None),
            (
                "2000-3000 r-xp 1000 8:1 7",
                "5000-6000 r-xp 4000 8:1 8",
                None,
            ),
            ("2000-3000 rw-p 9000 8:1 7", "5000-6000 r-xp 0 8:1 7", None),
        ] {
            let [before, after] = [before, after].map(|line| format!("{line} /program\n"));
            let moved = moved_code(&anonymous, before.as_bytes(), after.as_bytes());
            assert_eq!(moved.map(|moved| moved.offset), offset, "{before}{after}");
        }
    }
}
