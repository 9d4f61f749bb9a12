//! Source lines and inlined frames.
//!
//! A few bytes of DWARF can stand for a large table, so none is built. The units are walked one at a time, and only
//! what concerns the wanted addresses is kept.

mod lines;
mod names;
mod scopes;
mod split;
mod units;

use std::cell::Cell;
use std::ops::Range;
use std::time::Instant;

use gimli::{DebugInfoOffset, EndianSlice, LittleEndian, SectionId, UnitRef, UnitType};

use self::lines::Files;
use self::split::SplitFiles;
use self::units::Units;
use super::budget::Reservation;
use super::debug_file::{self, DebugFile};
use super::elf::Elf;
use super::go;
use super::image::Image;
use super::lookup::{Allowance, Loss, SourceLines};
use super::settings::Context;
use super::table::MAX_NAME;
use crate::model::{Line, Map, Text};

type Slice<'a> = EndianSlice<'a, LittleEndian>;
type Sections = Map<SectionId, Vec<u8>>;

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
pub const ANSWER_BYTES: usize = 64;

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

    /// Those of the addresses that lie in a unit's ranges, with nothing found of them.
    fn in_unit(&self, unit: UnitRef<Slice>, meter: &Meter) -> Result<Self> {
        let mut addresses = Vec::new();
        let mut ranges = unit.unit_ranges()?;
        while let Some(range) = ranges.next()? {
            meter.step()?;
            if !self.is_discarded(range.begin) {
                let within = &self.addresses[self.within(range.begin, range.end)];
                meter.take(within.len() * size_of::<Description>())?;
                addresses.extend(within);
            }
        }
        Ok(Self::new(addresses, self.has_code_at_zero))
    }
}

/// What a split unit has goes straight into `answers`, since its entries are not among `units`.
fn search_unit(
    units: &mut Units,
    index: usize,
    split_files: &SplitFiles,
    wanted: &mut Wanted,
    meter: &Meter,
    answers: &mut Map<u64, SourceLines>,
) -> Result<()> {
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
        if unit.dwo_id.is_some() {
            skip_malformed(split_files.search(unit, wanted, meter, answers))?;
        }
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

fn slice_of(sections: &Sections, id: SectionId) -> Slice<'_> {
    let content = sections.get(&id).map_or(&[][..], Vec::as_slice);
    Slice::new(content, LittleEndian)
}

fn read_sections(
    elf: &Elf,
    ids: &[SectionId],
    name_of: fn(SectionId) -> Option<&'static str>,
    limit: usize,
) -> Result<Sections> {
    let present = ids
        .iter()
        .filter_map(|id| Some((*id, elf.section(name_of(*id)?)?)));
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

/// Names the scopes that were found, and adds the lines of each address that has none yet.
fn add_answers(
    units: &mut Units,
    wanted: Wanted,
    meter: &Meter,
    answers: &mut Map<u64, SourceLines>,
) -> Result<()> {
    let scopes = wanted.descriptions.iter().flat_map(|one| &one.scopes);
    let functions = names::find(units, scopes.map(|scope| scope.entry), meter)?;
    for (address, description) in wanted.addresses.into_iter().zip(wanted.descriptions) {
        let is_found = description.position.is_some() || !description.scopes.is_empty();
        if is_found && !answers.contains_key(&address) {
            let source = lines_of(description, &functions);
            let bytes = ANSWER_BYTES + size_of_val(&*source.lines);
            let taken = meter.limits.answer.memory.take(bytes);
            taken.ok_or(Error::Limit(Loss::ManyLines))?;
            answers.insert(address, source);
        }
    }
    Ok(())
}

fn search(
    sections: &Sections,
    split_files: &SplitFiles,
    mut wanted: Wanted,
    meter: &Meter,
    answers: &mut Map<u64, SourceLines>,
) -> Result<()> {
    let dwarf = gimli::Dwarf::load(|id| Result::Ok(slice_of(sections, id)))?;
    let mut units = Units::new(&dwarf, meter)?;
    for index in 0..units.count() {
        let searched = search_unit(&mut units, index, split_files, &mut wanted, meter, answers);
        skip_malformed(searched)?;
    }
    add_answers(&mut units, wanted, meter, answers)
}

/// The lines at some file addresses, from the file or its debug file. Without DWARF, Go's own table gives them.
pub fn find_lines(
    image: &Image,
    context: &Context,
    addresses: Vec<u64>,
    limits: &Limits,
) -> FoundLines {
    let memory = limits.working_memory;
    let mut found = FoundLines::default();
    let Some(own) = Elf::parse(image, memory) else {
        return found;
    };
    let debug_file = match own.section(".debug_info") {
        Some(_) => DebugFile::None,
        None => debug_file::find(&own, context),
    };
    let debug = match &debug_file {
        DebugFile::Found(image) => Elf::parse(image, memory),
        DebugFile::Awaited | DebugFile::None => None,
    };
    let elf = debug.as_ref().unwrap_or(&own);
    if elf.section(".debug_info").is_none() {
        return go::find_lines(&own, addresses, limits);
    }
    let meter = Meter {
        limits,
        steps: Cell::new(0),
    };
    let settings = &context.settings;
    let sections = read_sections(elf, &SECTIONS, |id| Some(id.name()), settings.memory);
    let searched = sections.and_then(|sections| {
        meter.take(addresses.len() * size_of::<Description>())?;
        let mut code = elf.sections.iter().filter(|section| section.executable);
        let wanted = Wanted::new(addresses, code.any(|section| section.address == 0));
        let split_files = SplitFiles::new(image, settings);
        search(&sections, &split_files, wanted, &meter, &mut found.lines)
    });
    if let Err(Error::Limit(loss)) = searched {
        found.loss = Some(loss);
    }
    found
}

#[cfg(test)]
mod tests;
