//! The executable ranges of a process.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;

use super::ModuleId;
use super::tables::Cached;
use crate::model::Mapping;

/// What an entry of a B-tree takes, with its part of a node that is two thirds full.
const REGION_BYTES: usize = 48;
/// The two reference counts and the allocator's headers around a [`MappedFile`] and its path.
const FILE_OVERHEAD: usize = 80;

/// One mapping of a file, shared by the pieces that are left of it and by the children that inherit it.
pub struct MappedFile {
    pub mapping: Arc<Mapping>,
    /// Its id, once a sample has hit it.
    pub module: Cell<Option<Cached<ModuleId>>>,
}

#[derive(Clone)]
struct Region {
    end: u64,
    /// `None` for memory that no file backs.
    file: Option<Rc<MappedFile>>,
}

impl Region {
    fn bytes(&self) -> usize {
        let file = self.file.as_ref().map_or(0, |file| {
            size_of::<MappedFile>()
                + size_of::<Mapping>()
                + FILE_OVERHEAD
                + file.mapping.path.capacity()
        });
        REGION_BYTES + file
    }
}

/// Regions that do not overlap, by their starts.
#[derive(Clone, Default)]
struct Layer {
    regions: BTreeMap<u64, Region>,
    bytes: usize,
}

impl Layer {
    fn add(&mut self, start: u64, region: Region) {
        self.bytes += region.bytes();
        self.regions.insert(start, region);
    }

    /// The new region replaces whatever it covers.
    fn insert(&mut self, start: u64, region: Region) {
        while let Some((&old_start, old)) = self.regions.range(..region.end).next_back()
            && old.end > start
        {
            let old = old.clone();
            self.regions.remove(&old_start);
            self.bytes -= old.bytes();
            if old.end > region.end {
                self.add(region.end, old.clone());
            }
            if old_start < start {
                self.add(old_start, Region { end: start, ..old });
            }
        }
        self.add(start, region);
    }
}

/// The part of a mapping around an address.
pub struct Found<'a> {
    pub start: u64,
    pub end: u64,
    pub file: Option<&'a MappedFile>,
}

/// The kernel reports no unmapping, so a mapping lasts until another covers it.
///
/// A fork shares the parent's layers, and each side then maps into a new layer on top. So a child costs only what it
/// maps itself, however large its parent is.
#[derive(Default)]
pub struct AddressSpace {
    /// The oldest first. A later one hides what it covers.
    layers: Vec<Rc<Layer>>,
    /// The last jitdump file that was mapped.
    pub jit_dump: Option<Arc<Mapping>>,
    /// How often a file was mapped into it.
    pub files_mapped: u32,
}

impl AddressSpace {
    /// Returns the most bytes by which it has grown.
    pub fn map(&mut self, mapping: Mapping) -> usize {
        let (start, end) = (mapping.start, mapping.end);
        if start >= end {
            return 0;
        }
        let file = (!mapping.is_anonymous()).then(|| {
            Rc::new(MappedFile {
                mapping: Arc::new(mapping),
                module: Cell::new(None),
            })
        });
        if let Some(file) = file.as_ref().filter(|file| file.mapping.is_jit_dump()) {
            self.jit_dump = Some(file.mapping.clone());
        }
        self.files_mapped = self.files_mapped.wrapping_add(file.is_some().into());
        let region = Region { end, file };
        let bytes = region.bytes();
        match self.layers.last_mut().and_then(Rc::get_mut) {
            Some(own) => own.insert(start, region),
            None => {
                let mut own = Layer::default();
                own.insert(start, region);
                self.layers.push(Rc::new(own));
            }
        }
        bytes
    }

    /// Merges layers of like size, which keeps their number logarithmic. Returns the bytes that were copied.
    pub fn compact(&mut self) -> usize {
        let mut copied = 0;
        while let [.., lower, upper] = &mut self.layers[..]
            && lower.regions.len() <= 2 * upper.regions.len()
        {
            if Rc::get_mut(lower).is_none() {
                copied += lower.bytes;
            }
            let merged = Rc::make_mut(lower);
            for (start, region) in &upper.regions {
                merged.insert(*start, region.clone());
            }
            self.layers.pop();
        }
        copied
    }

    /// The address space of a child.
    pub fn fork(&self) -> Self {
        Self {
            layers: self.layers.clone(),
            jit_dump: self.jit_dump.clone(),
            files_mapped: self.files_mapped,
        }
    }

    #[inline]
    pub fn find(&self, address: u64) -> Option<Found<'_>> {
        // The range around the address that the layers so far leave visible.
        let (mut start, mut end) = (0, u64::MAX);
        for (depth, layer) in self.layers.iter().enumerate().rev() {
            match layer.regions.range(..=address).next_back() {
                Some((region_start, region)) if address < region.end => {
                    return Some(Found {
                        start: start.max(*region_start),
                        end: end.min(region.end),
                        file: region.file.as_deref(),
                    });
                }
                Some((_, below)) => start = start.max(below.end),
                None => {}
            }
            if depth > 0
                && let Some((above, _)) = layer.regions.range(address..).next()
            {
                end = end.min(*above);
            }
        }
        None
    }

    /// The nearest mapping of a file's code below an address. A file's static data follows its code.
    pub fn file_below(&self, address: u64) -> Option<&Arc<Mapping>> {
        let layers = self.layers.iter();
        let nearest = layers.filter_map(|layer| layer.regions.range(..=address).next_back());
        let (_, region) = nearest.max_by_key(|(start, _)| **start)?;
        Some(&region.file.as_ref()?.mapping)
    }

    /// The mappings of files among its lowest and its highest regions, where a program and its libraries lie.
    pub fn files(&self) -> impl Iterator<Item = &Arc<Mapping>> + Clone {
        const FROM_EACH_END: usize = 1024;
        let regions = self.layers.iter().flat_map(|layer| {
            let regions = layer.regions.values();
            let highest = regions
                .clone()
                .skip(FROM_EACH_END)
                .rev()
                .take(FROM_EACH_END);
            regions.take(FROM_EACH_END).chain(highest)
        });
        let mappings = regions.filter_map(|region| Some(&region.file.as_ref()?.mapping));
        mappings.filter(|mapping| mapping.path.is_absolute())
    }

    pub fn is_empty(&self) -> bool {
        self.layers.is_empty()
    }

    /// All the bytes that it keeps alive, those that it shares included.
    pub fn bytes(&self) -> usize {
        self.layers.iter().map(|layer| layer.bytes).sum()
    }

    /// Its part of those bytes, so that the parts of all address spaces add up to the memory in use.
    pub fn proportional_bytes(&self) -> usize {
        let part = |layer: &Rc<Layer>| layer.bytes / Rc::strong_count(layer);
        self.layers.iter().map(part).sum()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn file(start: u64, end: u64, offset: u64) -> Mapping {
        Mapping {
            start,
            end,
            offset,
            path: "/file".into(),
            ..Mapping::default()
        }
    }

    #[test]
    fn every_address_belongs_to_the_last_mapping_that_covered_it_in_its_own_process() {
        const SIZE: usize = 64;
        let mut rng = fastrand::Rng::with_seed(4);
        let mut processes = vec![(AddressSpace::default(), [None; SIZE])];
        for offset in 0..600 {
            let index = rng.usize(..processes.len());
            let (space, model) = &mut processes[index];
            let start = rng.usize(..SIZE);
            let end = SIZE.min(start + rng.usize(..8));
            space.map(file(start as u64, end as u64, offset));
            model[start..end].fill(Some(offset));
            if rng.u8(..20) == 0 {
                space.compact();
                let child = (space.fork(), *model);
                processes.push(child);
            }
            for (space, model) in &processes {
                let address = rng.usize(..SIZE);
                let Some(found) = space.find(address as u64) else {
                    assert_eq!(model[address], None);
                    continue;
                };
                let mapped = Some(found.file.unwrap().mapping.offset);
                let range = found.start as usize..found.end as usize;
                assert!(range.contains(&address));
                assert!(model[range].iter().all(|slot| *slot == mapped));
            }
        }
    }

    #[test]
    fn children_that_each_add_a_mapping_do_not_copy_their_parent() {
        let mut parent = AddressSpace::default();
        for page in 0..40_000 {
            parent.map(file(page, page + 1, 0));
        }
        let alone = parent.proportional_bytes();
        let mut children = Vec::new();
        for page in 50_000..50_200 {
            parent.map(file(page, page + 1, 0));
            parent.compact();
            let mut child = parent.fork();
            child.map(file(60_000, 60_001, 0));
            children.push(child);
        }
        let all = children.iter().chain([&parent]);
        let together: usize = all.map(AddressSpace::proportional_bytes).sum();
        assert!(together < alone + alone / 10, "{together} against {alone}");
        assert!(parent.layers.len() <= 10);
    }
}
