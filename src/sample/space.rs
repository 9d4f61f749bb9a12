//! Address spaces, and the table of the places in them that samples have hit.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use crate::model::Mapping;
use crate::symbols::ModuleKey as Place;

const MAX_PLACES: usize = 1 << 16;
/// Twice the kernel's default limit on mappings.
const MAX_REGIONS: usize = 1 << 17;

/// An index into [`Places`].
pub type PlaceId = u32;
pub const NOWHERE: PlaceId = 0;
pub const KERNEL: PlaceId = 1;
pub const GUEST: PlaceId = 2;
/// No code, but a mark in the stack of a thread that blocks.
pub const STACK_WORD: PlaceId = 3;

/// A code address that no longer depends on where a process mapped it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Spot {
    pub place: PlaceId,
    pub offset: u64,
}

impl Spot {
    pub const UNKNOWN: Self = Self {
        place: NOWHERE,
        offset: 0,
    };
}

pub struct Places {
    all: Vec<Place>,
    hit: Vec<bool>,
    fresh: Vec<PlaceId>,
}

impl Default for Places {
    fn default() -> Self {
        let all = vec![
            Place::Opaque("[unknown]".into()),
            Place::Kernel,
            Place::Opaque("[guest]".into()),
            Place::Opaque("[stack]".into()),
        ];
        Self {
            hit: vec![true; all.len()],
            all,
            fresh: Vec::new(),
        }
    }
}

impl Places {
    pub fn add(&mut self, place: Place) -> PlaceId {
        if self.all.len() >= MAX_PLACES {
            return NOWHERE;
        }
        self.all.push(place);
        self.hit.push(false);
        self.all.len() as PlaceId - 1
    }

    #[inline]
    pub fn hit(&mut self, place: PlaceId) {
        if !std::mem::replace(&mut self.hit[place as usize], true) {
            self.fresh.push(place);
        }
    }

    /// The places that were hit for the first time in this run since the last call.
    pub fn take_fresh(&mut self) -> Vec<(PlaceId, Place)> {
        self.fresh
            .drain(..)
            .map(|place| (place, self.all[place as usize].clone()))
            .collect()
    }

    /// All places, for a run that ends. Their ids stay good for the next.
    pub fn end_run(&mut self) -> Vec<Place> {
        self.fresh.clear();
        self.hit.fill(false);
        self.all.clone()
    }
}

/// One mapping, shared by the pieces that are left of it and by the children that inherit it.
pub struct Origin {
    pub mapping: Arc<Mapping>,
    pub anonymous: bool,
    place: AtomicU32,
}

impl Origin {
    #[inline]
    pub fn place(&self, first_time: impl FnOnce() -> PlaceId) -> PlaceId {
        if self.place.load(Ordering::Relaxed) == NOWHERE {
            self.place.store(first_time(), Ordering::Relaxed);
        }
        self.place.load(Ordering::Relaxed)
    }
}

/// The executable ranges of a process: by start, their ends and origins. A fork shares them until one side changes.
#[derive(Clone, Default)]
pub struct Space(Arc<BTreeMap<u64, (u64, Arc<Origin>)>>);

impl Space {
    /// The new mapping replaces whatever it covers.
    pub fn map(&mut self, mapping: Mapping) {
        let (start, end) = (mapping.start, mapping.end);
        if start >= end {
            return;
        }
        let regions = Arc::make_mut(&mut self.0);
        if regions.len() >= MAX_REGIONS {
            regions.clear();
        }
        while let Some((from, (to, origin))) = regions
            .range(..end)
            .next_back()
            .filter(|(_, region)| region.0 > start)
        {
            let (from, to, origin) = (*from, *to, origin.clone());
            regions.remove(&from);
            regions.extend((to > end).then(|| (end, (to, origin.clone()))));
            regions.extend((from < start).then_some((from, (start, origin))));
        }
        let anonymous = mapping.is_anonymous();
        regions.insert(
            start,
            (
                end,
                Arc::new(Origin {
                    mapping: Arc::new(mapping),
                    anonymous,
                    place: AtomicU32::new(NOWHERE),
                }),
            ),
        );
    }

    /// The range that holds an address.
    #[inline]
    pub fn find(&self, address: u64) -> Option<(u64, u64, &Origin)> {
        self.0
            .range(..=address)
            .next_back()
            .filter(|(_, region)| address < region.0)
            .map(|(start, region)| (*start, region.0, &*region.1))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_address_belongs_to_the_last_mapping_that_covered_it() {
        let (mut rng, mut space, mut model) =
            (fastrand::Rng::with_seed(4), Space::default(), [None; 64]);
        for offset in 0..500 {
            let (start, end) = (rng.usize(..64), rng.usize(..=64));
            let (parent, before) = (space.clone(), model);
            space.map(Mapping {
                start: start as u64,
                end: end as u64,
                offset,
                ..Mapping::default()
            });
            model
                .iter_mut()
                .take(end)
                .skip(start)
                .for_each(|slot| *slot = Some(offset));
            let read = |space: &Space| {
                std::array::from_fn(|address| {
                    space
                        .find(address as u64)
                        .map(|found| found.2.mapping.offset)
                })
            };
            assert_eq!((read(&space), read(&parent)), (model, before));
        }
    }
}
