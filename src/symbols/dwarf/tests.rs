//! Made-up DWARF that is deep, endless or garbled.

use std::time::Duration;

use super::*;
use crate::config::Config;
use crate::symbols::Settings;
use crate::symbols::lookup::Detail;

/// One unit, with a function at 0x1000 in which another is inlined in itself this many times.
fn nested_inlining(depth: usize) -> (Vec<u8>, Vec<u8>) {
    let named_range = [0x03, 0x08, 0x11, 0x01, 0x12, 0x0b, 0, 0];
    let unit = [1, 0x11, 1, 0, 0];
    let abbreviations = [
        &unit[..],
        &[2, 0x2e, 1],
        &named_range,
        &[3, 0x1d, 1],
        &named_range,
    ];
    let range = [&0x1000u64.to_le_bytes()[..], &[16]].concat();
    let inlined = [b"\x03inner\0", &range[..]].concat().repeat(depth);
    let body = [
        &[4, 0, 0, 0, 0, 0, 8, 1][..],
        b"\x02outer\0",
        &range,
        &inlined,
    ]
    .concat();
    let info = [&(body.len() as u32).to_le_bytes()[..], &body].concat();
    (info, abbreviations.concat())
}

fn lines_at_0x1000(info: Vec<u8>, abbreviations: Vec<u8>, time: Duration) -> FoundLines {
    let limits = Limits {
        working_memory: &Reservation::of(24 << 20),
        answer: &Allowance {
            detail: Detail::Labels,
            memory: Reservation::of(4 << 20),
        },
        until: Instant::now() + time,
    };
    let meter = Meter {
        limits: &limits,
        steps: Cell::new(0),
    };
    let sections = [
        (SectionId::DebugInfo, info),
        (SectionId::DebugAbbrev, abbreviations),
    ];
    let mut found = FoundLines::default();
    let wanted = Wanted::new(vec![0x1000], false);
    let sections = Map::from_iter(sections);
    let image = Image::of_bytes(Vec::new());
    let settings = Settings::live(&Config::default());
    let split_files = SplitFiles::new(&image, &settings);
    if let Err(Error::Limit(loss)) =
        search(&sections, &split_files, wanted, &meter, &mut found.lines)
    {
        found.loss = Some(loss);
    }
    found
}

const PATIENT: Duration = Duration::from_secs(60);

#[test]
fn deep_inlining_is_cut_and_endless_inlining_is_refused() {
    for (depth, expected) in [(2, 3), (30_000, MAX_INLINED)] {
        let (info, abbreviations) = nested_inlining(depth);
        let found = lines_at_0x1000(info, abbreviations, PATIENT);
        let lines = &found.lines[&0x1000].lines;
        assert_eq!(lines.len(), expected);
        assert_eq!(lines[0].function.as_deref(), Some("inner"));
    }
    let (info, abbreviations) = nested_inlining(600_000);
    let found = lines_at_0x1000(info, abbreviations, PATIENT);
    assert_eq!(found.loss, Some(Loss::LargeDwarf));
}

#[test]
fn abbreviations_that_would_not_fit_are_not_parsed() {
    let found = lines_at_0x1000(
        nested_inlining(1).0,
        [1, 1, 0, 0, 0].repeat(200_000),
        PATIENT,
    );
    assert_eq!(found.loss, Some(Loss::LargeDwarf));
}

#[test]
fn the_search_ends_when_its_time_is_over() {
    let (info, abbreviations) = nested_inlining(1000);
    let found = lines_at_0x1000(info, abbreviations, Duration::ZERO);
    assert_eq!(found.loss, Some(Loss::SlowDwarf));
}

#[test]
fn garbled_dwarf_gives_few_lines_or_none() {
    let mut rng = fastrand::Rng::with_seed(9);
    for _ in 0..5000 {
        let (mut info, mut abbreviations) = nested_inlining(3);
        for bytes in [&mut info, &mut abbreviations] {
            let at = rng.usize(..bytes.len());
            bytes[at] = rng.u8(..);
        }
        let found = lines_at_0x1000(info, abbreviations, PATIENT);
        assert!(found.lines.values().all(|source| source.lines.len() <= 4));
    }
}
