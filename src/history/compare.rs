//! Compares two profiles function by function, and tells growth from sampling noise.

use foldhash::fast::RandomState;
use indexmap::IndexMap;
use serde::Serialize;

use crate::model::{Frame, Function, FunctionWeight, Map, Profile, Text, printable};

/// The chance that any function of two like profiles is taken to have changed is less than this.
const FALSE_ALARMS: f64 = 0.01;
/// How compilers mark the pieces and copies of a function, which differ from build to build. Most end in a number.
const CLONE_MARKS: [&str; 7] = [
    "isra",
    "constprop",
    "part",
    "cold",
    "llvm",
    "lto_priv",
    "__uniq",
];
/// What FlameGraph's scripts append to kernel, JIT and inlined frames.
const FOLDED_MARKS: [&str; 3] = ["_[k]", "_[j]", "_[i]"];

/// What each side's weights are divided by.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Normalization {
    /// Its total weight
    Share,
    /// The seconds that it sampled
    Time,
    /// Nothing, for two runs of the same job
    None,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    Grew,
    Noise,
    Shrank,
}

/// One function on both sides, normalized.
#[derive(Clone, Copy, Debug)]
pub struct Change {
    /// An index into the functions of either side.
    pub function: u32,
    /// Its own weight.
    pub old: f64,
    pub new: f64,
    /// With its callees.
    pub old_total: f64,
    pub new_total: f64,
    pub verdict: Verdict,
}

pub struct Comparison {
    /// The two have the same list of functions.
    pub old: Profile,
    pub new: Profile,
    pub normalization: Normalization,
    /// What normalizes a weight of each.
    pub old_scale: f64,
    pub new_scale: f64,
    /// How many standard errors a change must be.
    pub threshold: f64,
    /// Those that grew, most first, then those within the noise, and then those that shrank.
    pub changes: Vec<Change>,
}

/// The build ids of a profile's modules. `None` where it has several builds of one, or does not say.
fn build_ids(profile: &Profile) -> Map<&Text, Option<&Text>> {
    let mut ids = Map::default();
    for frame in profile.frames.iter() {
        let module = &profile.functions[frame.function as usize].module;
        let id = ids.entry(module).or_insert(frame.build_id.as_ref());
        if *id != frame.build_id.as_ref() {
            *id = None;
        }
    }
    ids
}

/// The name that a function has in every build and format.
fn lasting_name(function: &Function, is_same_build: bool) -> Text {
    let mut name = &*function.name;
    for mark in FOLDED_MARKS {
        name = name.strip_suffix(mark).unwrap_or(name);
    }
    // Demanglers put the marks in brackets.
    for opening in [" [clone .", " (."] {
        name = name.split_once(opening).map_or(name, |(whole, _)| whole);
    }
    let is_mark = |word: &str| CLONE_MARKS.contains(&word) || word.parse::<u128>().is_ok();
    if let Some((whole, marks)) = name.split_once('.')
        && marks.split('.').all(is_mark)
        && marks.split('.').any(|word| CLONE_MARKS.contains(&word))
    {
        name = whole;
    }
    // Stripped code is named by its address, which the next build changes.
    if let Some((module, address)) = name.rsplit_once("+0x")
        && !is_same_build
        && address.chars().all(|digit| digit.is_ascii_hexdigit())
    {
        return format!("{module}+0x…").into();
    }
    printable(name).replace(';', ":").into()
}

/// Gives both sides one list of functions, matched by name. A function has its module of the new side.
fn match_functions(old: &mut Profile, new: &mut Profile) {
    let (old_ids, new_ids) = (build_ids(old), build_ids(new));
    let mut modules = IndexMap::<Text, Text, RandomState>::default();
    let mut renumber = |profile: &Profile| {
        let mut indexes = Vec::new();
        for function in profile.functions.iter() {
            let id_in =
                |ids: &Map<&Text, Option<&Text>>| ids.get(&function.module).copied()?.cloned();
            let is_same_build = id_in(&old_ids).is_some() && id_in(&old_ids) == id_in(&new_ids);
            let entry = modules.entry(lasting_name(function, is_same_build));
            indexes.push(entry.index() as u32);
            let module = entry.or_default();
            if module.is_empty() {
                *module = function.module.clone();
            }
        }
        let renumbered = |frame: &Frame| Frame {
            function: indexes[frame.function as usize],
            ..frame.clone()
        };
        profile.frames.iter().map(renumbered).collect()
    };
    (new.frames, old.frames) = (renumber(new), renumber(old));
    let functions = modules.into_iter();
    new.functions = functions
        .map(|(name, module)| Function { name, module })
        .collect();
    old.functions = new.functions.clone();
}

/// One profile's weights, normalized, with what their noise is worked out from.
struct Side {
    scale: f64,
    weights: Vec<FunctionWeight>,
    /// For each function, the sum of the squares of its samples' weights.
    squares: Vec<f64>,
    /// What a typical sample adds to a normalized weight.
    sample_size: f64,
}

impl Side {
    fn new(profile: &Profile, normalization: Normalization) -> Self {
        let total = profile.total_weight() as f64;
        let scale = match normalization {
            Normalization::Share => 1.0 / total,
            Normalization::Time => 1.0 / profile.duration.as_secs_f64(),
            Normalization::None => 1.0,
        };
        let mut squares = vec![0.0; profile.functions.len()];
        for row in &profile.rows {
            let function = profile.frames[row.own as usize].function as usize;
            squares[function] += (row.weight as f64).powi(2) / row.samples.max(1) as f64;
        }
        Self {
            scale,
            weights: profile.function_weights(),
            sample_size: squares.iter().sum::<f64>() / total * scale,
            squares,
        }
    }

    fn own(&self, function: usize) -> f64 {
        self.weights[function].own as f64 * self.scale
    }

    /// Samples arrive at random. A function may have had few or none by chance, so `expected` sets a floor.
    fn variance(&self, function: usize, expected: f64) -> f64 {
        let seen = self.squares[function] * self.scale.powi(2);
        seen.max(expected * self.sample_size)
    }
}

fn check(old: &Profile, new: &Profile, normalization: Normalization) -> Result<(), String> {
    for (side, profile) in [("old", old), ("new", new)] {
        if profile.total_weight() == 0 {
            return Err(format!("the {side} profile has no samples"));
        }
        if normalization == Normalization::Time && profile.duration.is_zero() {
            return Err(format!(
                "the {side} profile does not say how long it sampled"
            ));
        }
    }
    let (old_unit, new_unit) = (old.sample_type.unit, new.sample_type.unit);
    if normalization != Normalization::Share && old_unit != new_unit {
        return Err(format!(
            "one profile is in {old_unit} and the other in {new_unit}, so only their shares compare"
        ));
    }
    Ok(())
}

impl Comparison {
    pub fn new(
        mut old: Profile,
        mut new: Profile,
        normalization: Normalization,
    ) -> Result<Self, String> {
        check(&old, &new, normalization)?;
        match_functions(&mut old, &mut new);
        let before = Side::new(&old, normalization);
        let after = Side::new(&new, normalization);
        let all = 0..new.functions.len();
        let has_weight = |index: &usize| before.own(*index) + after.own(*index) > 0.0;
        let tests = all.clone().filter(has_weight).count() as f64;
        // Both tails of a normal distribution past z hold less than exp(-z²/2).
        let threshold = (2.0 * (tests / FALSE_ALARMS).ln()).sqrt();
        let mut changes = Vec::new();
        for index in all {
            let (old, new) = (before.own(index), after.own(index));
            // If nothing has changed, the side with more samples knows the weight better.
            let expected = (old * after.sample_size + new * before.sample_size)
                / (before.sample_size + after.sample_size);
            let mut variance = before.variance(index, expected) + after.variance(index, expected);
            if normalization == Normalization::Share {
                variance *= (1.0 - expected).max(f64::EPSILON);
            }
            let verdict = match (new - old).abs() > threshold * variance.sqrt() {
                true if new > old => Verdict::Grew,
                true => Verdict::Shrank,
                false => Verdict::Noise,
            };
            changes.push(Change {
                function: index as u32,
                old,
                new,
                old_total: before.weights[index].total as f64 * before.scale,
                new_total: after.weights[index].total as f64 * after.scale,
                verdict,
            });
        }
        changes.retain(|change| change.old_total + change.new_total > 0.0);
        changes.sort_by(|a, b| (b.new - b.old).total_cmp(&(a.new - a.old)));
        changes.sort_by_key(|change| change.verdict);
        Ok(Self {
            old,
            new,
            normalization,
            old_scale: before.scale,
            new_scale: after.scale,
            threshold,
            changes,
        })
    }
}
