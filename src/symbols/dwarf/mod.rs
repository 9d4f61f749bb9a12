//! Source lines and inlined frames.
//!
//! A few bytes of DWARF can stand for a large table, so none is built. The units are walked one at a time, and only
//! what concerns the wanted addresses is kept.

mod lines;
mod names;
mod scopes;
mod units;

use std::cell::Cell;
use std::ops::Range;
use std::time::Instant;

use gimli::{DebugInfoOffset, EndianSlice, LittleEndian, SectionId, UnitRef, UnitType};

use self::lines::Files;
use self::units::Units;
use super::budget::Reservation;
use super::debug_file;
use super::elf::Elf;
use super::image::Image;
use super::lookup::{Allowance, Loss, SourceLines};
use super::settings::Settings;
use super::table::MAX_NAME;
use crate::model::{Line, Map, Text};

type Slice<'a> = EndianSlice<'a, LittleEndian>;

const SECTIONS: [SectionId; 9] = [
    SectionId::DebugInfo,
    SectionId::DebugAbbrev,
    SectionId::DebugAddr,
    SectionId::DebugLine,
    SectionId::DebugLineStr,
    SectionId::DebugRanges,
    SectionId::DebugRngLists,
    SectionId::DebugStr,
    SectionId::DebugStrOffsets,
];
const MAX_INLINED: usize = 64;
/// The clock is read once in this many steps.
const STEPS_PER_CHECK: u32 = 64;
/// What an address with lines takes in an answer, beside the lines.
const ANSWER_BYTES: usize = 64;

pub struct Limits<'a> {
    pub working_memory: &'a Reservation,
    pub answer: &'a Allowance,
    pub until: Instant,
}

#[derive(Default)]
pub struct FoundLines {
    pub lines: Map<u64, SourceLines>,
    /// Why some are missing.
    pub loss: Option<Loss>,
}

enum Error {
    /// This costs only the unit.
    Malformed,
    /// This ends the search.
    Limit(Loss),
}

type Result<T> = std::result::Result<T, Error>;

impl From<gimli::Error> for Error {
    fn from(_: gimli::Error) -> Self {
        Self::Malformed
    }
}

/// Passes on only the errors that end the search.
fn skip_malformed(result: Result<()>) -> Result<()> {
    match result {
        Err(Error::Malformed) => Ok(()),
        other => other,
    }
}

/// A string of the DWARF, cut to the longest name.
fn bounded(string: Slice<'_>) -> &[u8] {
    &string.slice()[..string.len().min(MAX_NAME)]
}

/// Holds the search to its limits.
struct Meter<'a> {
    limits: &'a Limits<'a>,
    steps: Cell<u32>,
}

impl Meter<'_> {
    /// Every loop whose length the file decides calls this.
    fn step(&self) -> Result<()> {
        self.steps.set(self.steps.get().wrapping_add(1));
        if self.steps.get().is_multiple_of(STEPS_PER_CHECK) {
            self.check_time()?;
        }
        Ok(())
    }

    fn check_time(&self) -> Result<()> {
        if Instant::now() > self.limits.until {
            return Err(Error::Limit(Loss::SlowDwarf));
        }
        Ok(())
    }

    fn take(&self, bytes: usize) -> Result<()> {
        let taken = self.limits.working_memory.take(bytes);
        taken.ok_or(Error::Limit(Loss::LargeDwarf))
    }

    fn text(&self, whole: &Text) -> Result<Text> {
        let kept = self.limits.answer.text(whole);
        kept.ok_or(Error::Limit(Loss::ManyLines))
    }
}

#[derive(Clone, Default)]
struct Position {
    file: Option<Text>,
    line: Option<u32>,
}

/// A function, or a copy of one that was inlined.
#[derive(Clone)]
struct Scope {
    entry: DebugInfoOffset,
    /// Where an inlined function was called from.
    call: Position,
}

/// What has been found of one address.
#[derive(Clone, Default)]
struct Description {
    position: Option<Position>,
    /// The outermost first.
    scopes: Vec<Scope>,
}

/// The addresses that are looked for.
struct Wanted {
    /// Sorted and distinct.
    addresses: Vec<u64>,
    descriptions: Vec<Description>,
    /// Linkers move the DWARF of code that they discard to address 0, so only firmware has true ranges there.
    has_code_at_zero: bool,
}

impl Wanted {
    fn new(mut addresses: Vec<u64>, has_code_at_zero: bool) -> Self {
        addresses.sort_unstable();
        addresses.dedup();
        Self {
            descriptions: vec![Description::default(); addresses.len()],
            addresses,
            has_code_at_zero,
        }
    }

    /// The indexes of the addresses in a range.
    fn within(&self, begin: u64, end: u64) -> Range<usize> {
        let first = self.addresses.partition_point(|address| *address < begin);
        let count = self.addresses[first..].partition_point(|address| *address < end);
        first..first + count
    }

    fn is_discarded(&self, begin: u64) -> bool {
        begin == 0 && !self.has_code_at_zero
    }

    /// A unit that gives no ranges may hold any address.
    fn may_lie_in(&self, unit: UnitRef<Slice>, meter: &Meter) -> Result<bool> {
        let mut ranges = unit.unit_ranges()?;
        let mut has_ranges = false;
        while let Some(range) = ranges.next()? {
            meter.step()?;
            has_ranges = true;
            if !self.is_discarded(range.begin) && !self.within(range.begin, range.end).is_empty() {
                return Ok(true);
            }
        }
        Ok(!has_ranges)
    }
}

fn search_unit(units: &mut Units, index: usize, wanted: &mut Wanted, meter: &Meter) -> Result<()> {
    let header = units.header(index)?;
    let has_no_code = matches!(
        header.type_(),
        UnitType::Type { .. } | UnitType::SplitType { .. } | UnitType::Partial
    );
    if has_no_code {
        return Ok(());
    }
    let unit = units.open(header, meter)?;
    let unit = unit.unit_ref(units.dwarf);
    if wanted.may_lie_in(unit, meter)? {
        let mut files = Files::new(unit);
        skip_malformed(lines::find(unit, &mut files, wanted, meter))?;
        scopes::find(unit, &mut files, wanted, meter)?;
    }
    Ok(())
}

fn lines_of(description: Description, functions: &names::Functions) -> SourceLines {
    let mut position = description.position.unwrap_or_default();
    let Some(outermost) = description.scopes.first() else {
        return SourceLines {
            lines: vec![Line {
                function: None,
                file: position.file,
                line: position.line,
            }],
            first_line: None,
        };
    };
    let mut lines = Vec::with_capacity(description.scopes.len().min(MAX_INLINED));
    for scope in description.scopes.iter().rev().take(MAX_INLINED) {
        lines.push(Line {
            function: functions[&scope.entry].name.clone(),
            file: position.file,
            line: position.line,
        });
        position = scope.call.clone();
    }
    SourceLines {
        lines,
        first_line: functions[&outermost.entry].first_line,
    }
}

fn read_sections(elf: &Elf, limit: usize) -> Result<Map<SectionId, Vec<u8>>> {
    let present = SECTIONS.map(|id| Some((id, elf.section(id.name())?)));
    let present = present.into_iter().flatten();
    let sizes = present
        .clone()
        .map(|(_, section)| elf.content_size(section) as usize);
    let size = sizes.fold(0, usize::saturating_add);
    if size > limit || elf.memory.could_take(size).is_none() {
        return Err(Error::Limit(Loss::LargeDwarf));
    }
    let mut contents = Map::default();
    for (id, section) in present {
        contents.insert(id, elf.content(section).unwrap_or_default());
        if elf.memory.shortage().is_some() {
            return Err(Error::Limit(Loss::LargeDwarf));
        }
    }
    Ok(contents)
}

fn search(
    sections: &Map<SectionId, Vec<u8>>,
    mut wanted: Wanted,
    meter: &Meter,
    lines: &mut Map<u64, SourceLines>,
) -> Result<()> {
    let dwarf = gimli::Dwarf::load(|id| {
        let content = sections.get(&id).map_or(&[][..], Vec::as_slice);
        Result::Ok(Slice::new(content, LittleEndian))
    })?;
    let mut units = Units::new(&dwarf, meter)?;
    for index in 0..units.count() {
        skip_malformed(search_unit(&mut units, index, &mut wanted, meter))?;
    }
    let scopes = wanted.descriptions.iter().flat_map(|one| &one.scopes);
    let functions = names::find(&mut units, scopes.map(|scope| scope.entry), meter)?;
    for (address, description) in wanted.addresses.into_iter().zip(wanted.descriptions) {
        if description.position.is_some() || !description.scopes.is_empty() {
            let source = lines_of(description, &functions);
            let bytes = ANSWER_BYTES + size_of_val(&*source.lines);
            let taken = meter.limits.answer.memory.take(bytes);
            taken.ok_or(Error::Limit(Loss::ManyLines))?;
            lines.insert(address, source);
        }
    }
    Ok(())
}

/// The lines at some file addresses, from the file or its debug file.
pub fn find_lines(
    image: &Image,
    settings: &Settings,
    addresses: Vec<u64>,
    limits: &Limits,
) -> FoundLines {
    let memory = limits.working_memory;
    let mut found = FoundLines::default();
    let Some(own) = Elf::parse(image, memory) else {
        return found;
    };
    let debug_image = match own.section(".debug_info") {
        Some(_) => None,
        None => debug_file::find(&own, &settings.debug_dirs),
    };
    let debug = debug_image
        .as_ref()
        .and_then(|image| Elf::parse(image, memory));
    let elf = debug.unwrap_or(own);
    if elf.section(".debug_info").is_none() {
        return found;
    }
    let meter = Meter {
        limits,
        steps: Cell::new(0),
    };
    let searched = read_sections(&elf, settings.memory).and_then(|sections| {
        meter.take(addresses.len() * size_of::<Description>())?;
        let mut code = elf.sections.iter().filter(|section| section.executable);
        let wanted = Wanted::new(addresses, code.any(|section| section.address == 0));
        search(&sections, wanted, &meter, &mut found.lines)
    });
    if let Err(Error::Limit(loss)) = searched {
        found.loss = Some(loss);
    }
    found
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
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
        if let Err(Error::Limit(loss)) = search(&sections, wanted, &meter, &mut found.lines) {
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
}
