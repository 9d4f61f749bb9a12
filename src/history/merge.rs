//! Adds runs up, so that each distinct stack and measure is there once.

use foldhash::fast::RandomState;
use indexmap::{IndexMap, IndexSet};

use super::compact::{CompactRow, CompactRun, Tables};
use super::merged_tables::{Addresses, MergedTables, Renumbering};
use crate::model::{
    ContendedLine, Detail, Family, FinishedRun, Labels, LevelWaits, Measure, OwnerId, SampleOwner,
    StackSamples, Value, add_weights,
};

const MEASURE_BYTES: usize = 1024;

fn add_row(total: &mut CompactRow, more: &mut CompactRow) {
    add_weights(&mut total.weights, &more.weights);
    match (&total.levels, more.levels.take()) {
        (_, None) => {}
        (None, more) => total.levels = more,
        (Some(so_far), Some(more)) => {
            let mut both = LevelWaits::default();
            both.add(so_far);
            both.add(&more);
            total.levels = both.to_sparse();
        }
    }
}

#[derive(PartialEq, Eq, Hash)]
struct MeasureKey {
    owner: Option<OwnerId>,
    victim: Option<OwnerId>,
    family: Family,
    labels: Labels,
}

/// It keeps only the frames and owners that are used, and tells no CPUs apart.
pub struct Merge {
    /// All but what the other fields hold.
    head: FinishedRun,
    addresses: Addresses,
    owners: IndexSet<SampleOwner, RandomState>,
    tables: MergedTables,
    /// Equal ones stay apart until [`Self::add_up_rows`].
    rows: Vec<CompactRow>,
    /// The first rows, whose memory [`Self::bytes`] has counted.
    counted_rows: usize,
    row_bytes: usize,
    measures: IndexMap<MeasureKey, Value, RandomState>,
}

impl Merge {
    pub fn of(first: CompactRun, addresses: Addresses) -> Self {
        let mut head = FinishedRun {
            method: first.head.method.clone(),
            ..FinishedRun::default()
        };
        head.time.start = first.head.time.start;
        if addresses == Addresses::Dropped {
            head.detail = Detail::Coarse;
        }
        let mut merge = Self {
            head,
            addresses,
            owners: IndexSet::from_iter([SampleOwner::default()]),
            tables: MergedTables::default(),
            rows: Vec::new(),
            counted_rows: 0,
            row_bytes: 0,
            measures: IndexMap::default(),
        };
        merge.add(first);
        merge
    }

    /// Adds a later run.
    pub fn add(&mut self, run: CompactRun) {
        let head = run.head;
        let mut new_ids = vec![None; head.owners.len()];
        let mut owner = |old: OwnerId| {
            *new_ids[old.index()].get_or_insert_with(|| {
                let owner = SampleOwner {
                    cgroup: head.owners[old.index()].cgroup.clone(),
                    processor: None,
                };
                OwnerId(self.owners.insert_full(owner).0 as u32)
            })
        };
        let mut rows = run.rows;
        for row in &mut rows {
            row.key.owner = owner(row.key.owner);
        }
        for measure in head.measures {
            let key = MeasureKey {
                owner: measure.owner.map(&mut owner),
                victim: measure.victim.map(&mut owner),
                family: measure.family,
                labels: measure.labels,
            };
            self.measures
                .entry(key)
                .and_modify(|total| total.add(&measure.value))
                .or_insert(measure.value);
        }
        self.add_rows(rows, run.tables);

        let whole = &mut self.head;
        if !head.contended_lines.is_empty() {
            let lines = whole.contended_lines.drain(..).chain(head.contended_lines);
            whole.contended_lines = ContendedLine::joined(lines);
        }
        whole.samples += head.samples;
        whole.time.extend(&head.time);
        whole.detail = whole.detail.max(head.detail);
        for (path, growth) in head.cgroup_times.cgroups {
            if !growth.during.is_zero() {
                whole.cgroup_times.cgroups.entry(path).or_default().during += growth.during;
            }
        }
    }

    fn add_rows(&mut self, mut rows: Vec<CompactRow>, tables: Tables) {
        let mut renumbering = Renumbering::new(tables, &mut self.tables, self.addresses);
        for row in &mut rows {
            renumbering.apply(&mut row.key);
        }
        if self.rows.is_empty() {
            self.rows = rows;
        } else {
            self.rows.append(&mut rows);
        }
    }

    /// It sorts them, which needs no memory, and makes them compress better too.
    pub fn add_up_rows(&mut self) {
        self.rows.sort_unstable_by_key(|row| row.key);
        self.rows.dedup_by(|row, first| {
            let is_equal = row.key == first.key;
            if is_equal {
                add_row(first, row);
            }
            is_equal
        });
        self.counted_rows = 0;
        self.row_bytes = 0;
    }

    /// The memory that it takes once it is expanded.
    pub fn bytes(&mut self) -> usize {
        for row in &self.rows[self.counted_rows..] {
            let stack = self.tables.stack(&row.key);
            self.row_bytes += StackSamples::bytes_with(stack, row.levels.as_ref());
        }
        self.counted_rows = self.rows.len();
        self.row_bytes + self.tables.bytes() + self.measures.len() * MEASURE_BYTES
    }

    pub fn finish(mut self) -> CompactRun {
        self.add_up_rows();
        self.rows.shrink_to_fit();
        let mut head = self.head;
        head.owners = self.owners.into_iter().collect();
        for (key, value) in self.measures {
            head.measures.push(Measure {
                owner: key.owner,
                victim: key.victim,
                family: key.family,
                labels: key.labels,
                value,
            });
        }
        CompactRun {
            head,
            tables: self.tables.finish(),
            rows: self.rows,
        }
    }
}
