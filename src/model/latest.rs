//! A session's last run, or the runs of its window. They are merged only when a profile is asked for.

use std::sync::Arc;

use super::{FinishedRun, Map, Profile, SAMPLES, StackSamples, Text};

/// What a profile may say of the cgroup that a sample was taken in.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Disclosure {
    Named,
    /// The config excludes it. Its samples go under the selected ancestor that includes them, if there is one.
    Excluded {
        ancestor: Option<Text>,
    },
    /// The session leaves its samples out.
    LeftOut,
}

#[derive(Clone, Debug)]
pub struct LatestRuns {
    pub session: Text,
    /// The oldest first. Never empty, and they name functions.
    runs: Vec<Arc<FinishedRun>>,
    /// Of each owner's cgroup.
    disclosures: Map<Option<Text>, Disclosure>,
}

impl LatestRuns {
    /// `None` if the runs name no functions.
    pub fn new(
        session: Text,
        runs: Vec<Arc<FinishedRun>>,
        disclosure: impl Fn(Option<&Text>) -> Disclosure,
    ) -> Option<Self> {
        runs.first()?.method.rankings.first()?;
        let mut disclosures = Map::default();
        for owner in runs.iter().flat_map(|run| &run.owners) {
            disclosures
                .entry(owner.cgroup.clone())
                .or_insert_with(|| disclosure(owner.cgroup.as_ref()));
        }
        Some(Self {
            session,
            runs,
            disclosures,
        })
    }

    /// Hides what a new config hides. What was hidden stays so.
    pub fn restrict(&mut self, disclosure: impl Fn(Option<&Text>) -> Disclosure) {
        for (cgroup, so_far) in &mut self.disclosures {
            let now = match &*so_far {
                Disclosure::Named => disclosure(cgroup.as_ref()),
                Disclosure::Excluded { ancestor } => disclosure(ancestor.as_ref()),
                Disclosure::LeftOut => continue,
            };
            if now != Disclosure::Named {
                *so_far = now;
            }
        }
    }

    /// Without the rows that the session leaves out, and without the names of excluded cgroups.
    pub fn profile(&self) -> Profile {
        let (first, later) = self.runs.split_first().expect("`new` saw a run");
        let merged = (!later.is_empty()).then(|| first.merged(later.iter().map(Arc::as_ref)));
        let profile = Profile::of_run(&self.session, merged.as_ref().unwrap_or(first));
        let mut profile = profile.expect("`new` saw a ranking");
        profile.rows.retain_mut(|row| {
            let disclosure = &self.disclosures[&row.cgroup];
            if let Disclosure::Excluded { ancestor } = disclosure {
                row.cgroup = ancestor.clone();
                row.thread = None;
            }
            *disclosure != Disclosure::LeftOut
        });
        profile
            .contended_lines
            .retain(|line| self.disclosures.get(&line.cgroup) == Some(&Disclosure::Named));
        for (cgroup, disclosure) in &self.disclosures {
            if *disclosure != Disclosure::Named {
                profile.excluded.extend(cgroup.clone());
            }
        }
        profile
    }

    /// Of the samples to which a test applies, the share that pass it. `None` if there are none.
    fn share(&self, test: impl Fn(&FinishedRun, &StackSamples) -> Option<bool>) -> Option<f64> {
        let mut passed = 0.0;
        let mut all = 0.0;
        for run in &self.runs {
            let disclosures = run.owners.iter().map(|one| &self.disclosures[&one.cgroup]);
            let disclosures = Vec::from_iter(disclosures);
            for samples in &run.stacks {
                if *disclosures[samples.owner.index()] != Disclosure::LeftOut
                    && let Some(passes) = test(run, samples)
                {
                    let count = samples.weights[SAMPLES] as f64;
                    all += count;
                    if passes {
                        passed += count;
                    }
                }
            }
        }
        (all > 0.0).then(|| passed / all)
    }

    /// The share of the samples that got a function name.
    pub fn named_ratio(&self) -> Option<f64> {
        self.share(|run, samples| Some(run.frames[samples.own as usize].is_named(&run.functions)))
    }

    /// Of the samples with user frames, the share whose stack has no gap at its root.
    pub fn complete_ratio(&self) -> Option<f64> {
        self.share(|run, samples| {
            run.frames[*samples.stack.last()? as usize]
                .kind
                .completes_stack()
        })
    }
}
