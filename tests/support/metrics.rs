//! The text exposition, parsed by other code than wrote it.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

pub type Labels<'a> = &'a [(&'a str, &'a str)];

#[derive(Clone, Debug, PartialEq)]
pub struct Sample {
    pub name: String,
    pub labels: BTreeMap<String, String>,
    pub value: f64,
}

#[derive(Clone, Debug, Default)]
pub struct Metrics(pub Vec<Sample>);

thread_local! {
    /// Whether an agent has told this test of switches without a sample.
    static UNSAMPLED: Cell<bool> = const { Cell::new(false) };
}

/// Runs a test that needs the shared engine's counts whole. A sandbox's kernel may write no samples for the tasks that
/// manage it, and the engine rightly disowns the counts around those. A failure is tried again only after that.
pub fn with_every_switch(test: impl Fn()) {
    for _ in 0..20 {
        UNSAMPLED.set(false);
        match catch_unwind(AssertUnwindSafe(&test)) {
            Ok(()) => return,
            Err(failure) if !UNSAMPLED.get() => resume_unwind(failure),
            Err(_) => eprintln!("again, as the kernel left switches unsampled"),
        }
    }
    test();
}

fn sample(line: &str) -> Option<Sample> {
    let (name, mut rest) = line.split_at(line.find(['{', ' '])?);
    let mut labels = BTreeMap::new();
    while let Some((key, quoted)) = rest
        .strip_prefix(['{', ','])
        .and_then(|rest| rest.split_once("=\""))
    {
        let (mut value, mut letters) = (String::new(), quoted.chars());
        loop {
            match letters.next()? {
                '"' => break,
                '\\' => value.push(
                    letters
                        .next()
                        .map(|letter| if letter == 'n' { '\n' } else { letter })?,
                ),
                letter => value.push(letter),
            }
        }
        assert!(labels.insert(key.to_owned(), value).is_none(), "{line}");
        rest = letters.as_str();
    }
    Some(Sample {
        name: name.into(),
        labels,
        value: rest.trim_start_matches(['}', ' ']).parse().ok()?,
    })
}

impl Metrics {
    pub fn new(samples: Vec<Sample>) -> Self {
        let metrics = Self(samples);
        UNSAMPLED.set(UNSAMPLED.get() || metrics.dropped("unsampled_switches") > 0.0);
        metrics
    }

    pub fn parse(text: &str) -> Self {
        let metrics = Self::new(
            text.lines()
                .filter(|line| !line.starts_with('#'))
                .map(|line| sample(line).unwrap_or_else(|| panic!("{line}")))
                .collect(),
        );
        let distinct: std::collections::BTreeSet<_> = metrics
            .0
            .iter()
            .map(|sample| (&sample.name, &sample.labels))
            .collect();
        assert_eq!(
            distinct.len(),
            metrics.0.len(),
            "a series is repeated in\n{text}"
        );
        metrics
    }

    /// The name may leave out `pmuscope_`.
    pub fn all(&self, name: &str, labels: Labels) -> Vec<&Sample> {
        let matches = |sample: &&Sample| {
            labels
                .iter()
                .all(|(key, value)| sample.labels.get(*key).map_or("", |own| own) == *value)
        };
        self.0
            .iter()
            .filter(|sample| sample.name.trim_start_matches("pmuscope_") == name)
            .filter(matches)
            .collect()
    }

    pub fn has(&self, name: &str, labels: Labels) -> bool {
        !self.all(name, labels).is_empty()
    }

    pub fn sum(&self, name: &str, labels: Labels) -> f64 {
        self.all(name, labels)
            .iter()
            .fold(0.0, |sum, sample| sum + sample.value)
    }

    #[track_caller]
    pub fn get(&self, name: &str, labels: Labels) -> f64 {
        let found = self.all(name, labels);
        assert!(
            found.len() == 1,
            "{} series of {name} {labels:?} among {:#?}",
            found.len(),
            self.all(name, &[])
        );
        found[0].value
    }

    /// The sums by one label.
    pub fn by(&self, key: &str, name: &str, labels: Labels) -> BTreeMap<String, f64> {
        let mut sums = BTreeMap::new();
        self.all(name, labels).iter().for_each(|sample| {
            *sums
                .entry(sample.labels.get(key).cloned().unwrap_or_default())
                .or_default() += sample.value
        });
        sums
    }

    pub fn state(&self, source: &str) -> String {
        self.by("state", "source_state", &[("source", source)])
            .into_keys()
            .collect()
    }

    pub fn runs(&self, session: &str) -> f64 {
        self.sum("sessions_total", &[("session", session), ("result", "ok")])
    }

    pub fn dropped(&self, reason: &str) -> f64 {
        self.sum("dropped_total", &[("reason", reason)])
    }

    #[track_caller]
    pub fn assert_no_counter_fell_since(&self, earlier: &Self) {
        let now: BTreeMap<_, _> = self
            .0
            .iter()
            .map(|sample| ((&sample.name, &sample.labels), sample.value))
            .collect();
        for old in earlier.0.iter().filter(|old| {
            ["_total", "_count", "_sum", "_bucket"]
                .iter()
                .any(|suffix| old.name.ends_with(suffix))
        }) {
            let fell = now
                .get(&(&old.name, &old.labels))
                .is_some_and(|value| *value < old.value);
            assert!(!fell, "{old:?} fell to {}", now[&(&old.name, &old.labels)]);
        }
    }
}
