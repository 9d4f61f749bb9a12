//! `/tmp/perf-PID.map`, in which a JIT names its code. It keeps growing, so it is read anew for each run and never kept.

use std::io::{BufRead, BufReader, Read, Seek, SeekFrom};

use super::table::{Found, MAX_NAME};
use crate::model::text;

/// Of a longer map, the newest part is read.
const MAX_BYTES: u64 = 64 << 20;
/// The longest piece of code that a line may name.
const MAX_SIZE: u64 = 16 << 20;

/// `START SIZE name`, in hexadecimal.
fn parse(line: &[u8]) -> Option<(u64, u64, &[u8])> {
    let mut fields = line.strip_suffix(b"\n")?.splitn(3, |byte| *byte == b' ');
    let mut hex = || {
        u64::from_str_radix(
            std::str::from_utf8(fields.next()?)
                .ok()?
                .trim_start_matches("0x"),
            16,
        )
        .ok()
    };
    let (start, size) = (hex()?, hex().filter(|size| *size <= MAX_SIZE)?);
    Some((
        start,
        start.checked_add(size)?,
        fields
            .next()
            .map(<[u8]>::trim_ascii)
            .filter(|name| !name.is_empty())?,
    ))
}

/// Names the sorted addresses. A later line wins, since JITs reuse their memory.
pub fn lookup(mut map: impl Read + Seek, addresses: &[u64]) -> std::io::Result<Vec<Option<Found>>> {
    let skip = map.seek(SeekFrom::End(0))?.saturating_sub(MAX_BYTES);
    map.seek(SeekFrom::Start(skip))?;
    let (mut reader, mut line) = (
        BufReader::with_capacity(64 << 10, map.take(MAX_BYTES)),
        Vec::new(),
    );
    let mut found: Vec<_> = addresses.iter().map(|_| None).collect();
    // Each address may be named again and again, but lines that each cover them all must not take for ever.
    let (mut whole, mut work) = (skip == 0, 1_000_000 + 256 * addresses.len());
    while (&mut reader)
        .take(MAX_NAME as u64)
        .read_until(b'\n', &mut line)?
        > 0
    {
        if let Some((start, end, name)) = parse(&line).filter(|_| whole) {
            let covered = addresses.partition_point(|address| *address < start)
                ..addresses.partition_point(|address| *address < end);
            work = work
                .checked_sub(covered.len())
                .ok_or_else(|| std::io::Error::other("too many overlapping lines"))?;
            if !covered.is_empty() {
                let name = text(name);
                found[covered].fill_with(|| {
                    Some(Found {
                        start,
                        end,
                        name: name.clone(),
                    })
                });
            }
        }
        whole = line.ends_with(b"\n");
        line.clear();
    }
    Ok(found)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn names(map: &str, addresses: &[u64]) -> Vec<Option<String>> {
        lookup(std::io::Cursor::new(map), addresses)
            .unwrap()
            .into_iter()
            .map(|found| Some(found?.name.to_string()))
            .collect()
    }

    #[test]
    fn the_last_whole_line_wins() {
        let map = "100 20 old\njunk\n0x110 0x10 JS:*new name\r\n120 10 half writt";
        assert_eq!(
            names(map, &[0x100, 0x11f, 0x120]),
            [Some("old".into()), Some("JS:*new name".into()), None]
        );
    }

    #[test]
    fn whatever_is_found_covers_its_address() {
        for map in
            crate::syntax::jumbles(&["1", "f", "ffffffffffffffff", " ", " ", "\n", "0x", "é"])
                .take(5000)
        {
            let found = lookup(std::io::Cursor::new(map), &[15]).unwrap();
            assert!(
                found[0]
                    .as_ref()
                    .is_none_or(|found| (found.start..found.end).contains(&15))
            );
        }
    }
}
