//! What one run of a session yields, and what yields it.

use std::os::fd::BorrowedFd;
use std::time::{Duration, SystemTime};

use super::cachelines::Touch;
use super::kinds::Style;
use super::leaves::{Leaf, LeafId};
use super::space::{PlaceId, STACK_WORD, Spot};
use super::tally::Tally;
use crate::model::{Family, Labels, Map, Problem, Value};
use crate::symbols::{ModuleKey as Place, RecordedKernel};

/// What a run adds to one counter or histogram.
pub struct Measure {
    /// `None` for a series that has no cgroup label.
    pub leaf: Option<LeafId>,
    pub family: Family,
    pub labels: Labels,
    pub value: Value,
}

pub struct Run {
    pub style: Style,
    pub tally: Tally,
    pub measures: Vec<Measure>,
    pub places: Vec<Place>,
    pub leaves: Vec<Leaf>,
    pub start: SystemTime,
    pub duration: Duration,
    pub problems: Vec<Problem>,
    /// Kernel code came or went.
    pub kernel_changed: bool,
    /// `None` for this kernel's own samples.
    pub recorded_kernel: Option<RecordedKernel>,
}

impl Run {
    pub fn new(style: Style, tally: Tally) -> Self {
        let (measures, places, leaves, duration, problems) = Default::default();
        Self {
            style,
            tally,
            measures,
            places,
            leaves,
            start: SystemTime::now(),
            duration,
            problems,
            kernel_changed: false,
            recorded_kernel: None,
        }
    }

    /// Takes in another recording's run of the same event.
    fn absorb(&mut self, other: Self) {
        let (places, leaves) = (self.places.len() as PlaceId, self.leaves.len() as LeafId);
        // Kernel addresses can be named only if both recordings are of one kernel.
        let same_kernel = self.recorded_kernel == other.recorded_kernel;
        let spot = |spot: &Spot| match &other.places[spot.place as usize] {
            Place::Kernel if same_kernel => *spot,
            _ if spot.place == STACK_WORD => *spot,
            _ => Spot {
                place: spot.place + places,
                ..*spot
            },
        };
        let callers: Map<_, _> = other
            .tally
            .callers
            .iter()
            .map(|(callers, id)| (*id, callers))
            .collect();
        for (key, weights) in &other.tally.cells {
            let stack: Vec<_> = [&key.spot]
                .into_iter()
                .chain(callers.get(&key.callers).into_iter().copied().flatten())
                .map(spot)
                .collect();
            self.tally.add(key.leaf + leaves, &stack, weights);
        }
        if let Some(touches) = self
            .tally
            .cachelines
            .as_mut()
            .and_then(|lines| lines.touches.as_mut())
        {
            let others = other
                .tally
                .cachelines
                .iter()
                .flat_map(|lines| lines.touches.iter().flatten());
            touches.extend(others.map(|(touch, counts)| {
                (
                    Touch {
                        spot: spot(&touch.spot),
                        ..*touch
                    },
                    *counts,
                )
            }));
        }
        self.tally.samples += other.tally.samples;
        other
            .tally
            .dropped
            .iter()
            .for_each(|(reason, count)| self.tally.drop(reason, *count));
        self.measures
            .extend(other.measures.into_iter().map(|measure| Measure {
                leaf: measure.leaf.map(|leaf| leaf + leaves),
                ..measure
            }));
        self.places.extend(other.places.into_iter().map(|place| {
            if matches!(place, Place::Kernel) {
                Place::Opaque("[kernel]".into())
            } else {
                place
            }
        }));
        self.leaves.extend(other.leaves);
        self.problems.extend(other.problems);
        self.duration += other.duration;
    }

    /// Joins the runs that have one name, if they are of one kind.
    pub fn merge(runs: Vec<(String, Self)>) -> Vec<(String, Self)> {
        let mut merged: Vec<(String, Self)> = Vec::new();
        for (mut name, run) in runs {
            if merged
                .iter()
                .any(|other| other.0 == name && other.1.style.kind != run.style.kind)
            {
                name = format!("{name}/{}", run.style.kind.word());
            }
            match merged.iter_mut().find(|other| other.0 == name) {
                Some((_, same)) => same.absorb(run),
                None => merged.push((name, run)),
            }
        }
        merged
    }
}

/// An open source of samples. Dropping it closes it.
pub trait Feed: Send {
    fn style(&self) -> Style;

    fn problems(&self) -> Vec<Problem>;

    /// Descriptors that turn readable when [`Self::poll`] is wanted before the next tick.
    fn wakeups(&self) -> Vec<BorrowedFd<'_>> {
        Vec::new()
    }

    fn tick(&self) -> Duration;

    /// Takes in what has arrived. Returns the places that this run has newly hit.
    fn poll(&mut self) -> Vec<(PlaceId, Place)>;

    /// Stops sampling, before the last harvest.
    fn stop(&mut self) {}

    /// Ends a run. Unless stopped, the next has begun.
    fn harvest(&mut self) -> Run;

    /// Whether it still covers all that opening it anew would.
    fn is_whole(&mut self) -> bool {
        true
    }

    /// Whether it must stay open between runs, since a new one would count the same again.
    fn keeps_its_place(&self) -> bool {
        false
    }
}
