//! An event as it is spelt, to the attrs that count it on this host.

use std::cell::OnceCell;
use std::path::PathBuf;

use perf_event_open_sys::bindings::{PERF_TYPE_RAW, PERF_TYPE_SOFTWARE, PERF_TYPE_TRACEPOINT};

use super::vendor::Vendor;
use crate::host::{Chip, Host, Pmu};
use crate::model::{Attr, Problem};
use crate::syntax::{Body, CpuList, EventSpec, NameGlob, Term, generic_events, nearest};

const SEE_LIST: &str = "`pmuscope list` shows the events of this host";

/// Where an event can be counted.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Home {
    Anywhere,
    /// On the cores of one type, of a CPU that has several.
    Cores {
        pmu: String,
        cpus: CpuList,
    },
    Uncore {
        pmu: String,
        cpus: CpuList,
    },
}

impl Home {
    pub fn cpus(&self) -> Option<&CpuList> {
        match self {
            Self::Anywhere => None,
            Self::Cores { cpus, .. } | Self::Uncore { cpus, .. } => Some(cpus),
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Resolved {
    pub attr: Attr,
    /// What one count is worth in the event's unit.
    pub scale: f64,
    pub home: Home,
}

/// A name that [`Resolver::resolve`] may know.
#[derive(Clone, Debug)]
pub struct Entry {
    pub name: String,
    pub origin: &'static str,
    pub unit: Option<String>,
}

pub struct Resolver<'a> {
    host: &'a Host,
    pmus: Vec<Pmu>,
    files: &'a [PathBuf],
    vendor: OnceCell<Vendor>,
}

fn hint<S: AsRef<str>>(word: &str, candidates: impl IntoIterator<Item = S>) -> String {
    nearest(word, candidates).map_or(SEE_LIST.into(), |name| {
        format!("did you mean {}?", name.as_ref())
    })
}

/// As in perf, `imc` also finds `uncore_imc_0`. Free-running PMUs count the same traffic again, so they need naming.
fn pmu_matches(pattern: &str, name: &str) -> bool {
    let numbered = name
        .trim_end_matches(|c: char| c.is_ascii_digit())
        .trim_end_matches('_');
    let glob = NameGlob::new(pattern);
    let matches = |name: &str| {
        glob.matches(name)
            || name
                .strip_prefix("uncore_")
                .is_some_and(|name| glob.matches(name))
    };
    (matches(name) || matches(numbered))
        && (!name.contains("free_running") || pattern.contains("free"))
}

impl<'a> Resolver<'a> {
    pub fn new(host: &'a Host, files: &'a [PathBuf]) -> Self {
        Self {
            host,
            pmus: host.pmus(),
            files,
            vendor: OnceCell::new(),
        }
    }

    fn vendor(&self) -> &Vendor {
        self.vendor
            .get_or_init(|| Vendor::load(self.files, self.host.machine.chip))
    }

    fn cores(&self) -> impl Iterator<Item = &Pmu> {
        self.pmus.iter().filter(|pmu| pmu.is_core())
    }

    fn hybrid(&self) -> bool {
        self.cores().count() > 1
    }

    fn on(&self, pmu: &Pmu, attr: Attr) -> Resolved {
        let home = match (&pmu.cpus, &pmu.cpumask) {
            (Some(cpus), _) if self.hybrid() => Home::Cores {
                pmu: pmu.name.clone(),
                cpus: cpus.clone(),
            },
            (None, Some(cpus)) => Home::Uncore {
                pmu: pmu.name.clone(),
                cpus: cpus.clone(),
            },
            _ => Home::Anywhere,
        };
        Resolved {
            attr,
            scale: 1.0,
            home,
        }
    }

    /// One attr for each PMU that counts the event.
    pub fn resolve(&self, spec: &EventSpec) -> Result<Vec<Resolved>, Problem> {
        let anywhere = |attr| {
            vec![Resolved {
                attr,
                scale: 1.0,
                home: Home::Anywhere,
            }]
        };
        let mut found = match &spec.body {
            Body::Generic { pmu, config } if *pmu != PERF_TYPE_SOFTWARE && self.hybrid() => self
                .cores()
                .map(|core| self.on(core, Attr::new(*pmu, config | u64::from(core.kind) << 32)))
                .collect(),
            Body::Generic { pmu, config } => anywhere(Attr::new(*pmu, *config)),
            Body::Raw(config) if self.cores().count() == 0 => {
                anywhere(Attr::new(PERF_TYPE_RAW, *config))
            }
            Body::Raw(config) => self.on_each(
                self.cores(),
                &[Term {
                    key: "config".into(),
                    value: Some(*config),
                }],
            )?,
            Body::Tracepoint { system, name } => anywhere(self.tracepoint(system, name)?),
            Body::Pmu { pmu, terms } => self.on_matching(pmu, terms)?,
            Body::Named(name) => self.named(name)?,
        };
        found
            .iter_mut()
            .for_each(|resolved| resolved.attr = spec.modifiers.apply(resolved.attr));
        Ok(found)
    }

    pub fn tracepoint(&self, system: &str, name: &str) -> Result<Attr, Problem> {
        let remedy = "mount it with `mount -t tracefs tracefs /sys/kernel/tracing`, and in a container mount that folder too";
        let events = self.host.tracepoints().ok_or_else(|| {
            Problem::unsupported("tracefs is not mounted, or not readable", remedy)
        })?;
        let id = std::fs::read_to_string(events.join(system).join(name).join("id"))
            .ok()
            .and_then(|id| id.trim().parse().ok());
        id.map(|id| Attr::new(PERF_TYPE_TRACEPOINT, id))
            .ok_or_else(|| {
                let whole = format!("{system}:{name}");
                Problem::unsupported(
                    format!("this kernel has no tracepoint {whole}"),
                    hint(&whole, self.host.tracepoint_names()),
                )
            })
    }

    fn named(&self, name: &str) -> Result<Vec<Resolved>, Problem> {
        let with_alias = |core| {
            self.pmus
                .iter()
                .filter(move |pmu| pmu.is_core() == core && pmu.alias(name).is_some())
        };
        if let Some(core) = [true, false]
            .into_iter()
            .find(|core| with_alias(*core).next().is_some())
        {
            return self.on_each(
                with_alias(core),
                &[Term {
                    key: name.to_owned(),
                    value: None,
                }],
            );
        }
        match self.vendor().get(name)? {
            Some((pmu, terms)) => self.on_matching(pmu, terms),
            None => {
                let bare = |entry: Entry| {
                    entry
                        .name
                        .split('/')
                        .nth(1)
                        .unwrap_or(&entry.name)
                        .to_owned()
                };
                Err(Problem::unsupported(
                    "no event has this name here",
                    hint(name, self.entries().into_iter().map(bare)),
                ))
            }
        }
    }

    /// `cpu` stands for the core PMUs, whatever their names.
    fn on_matching(&self, pattern: &str, terms: &[Term]) -> Result<Vec<Resolved>, Problem> {
        let chosen = |pmu: &&Pmu| {
            if pattern == "cpu" {
                pmu.is_core()
            } else {
                pmu_matches(pattern, &pmu.name)
            }
        };
        if !self.pmus.iter().any(|pmu| chosen(&pmu)) {
            return Err(Problem::unsupported(
                format!("this host has no PMU {pattern}"),
                hint(pattern, self.pmus.iter().map(|pmu| &pmu.name)),
            ));
        }
        self.on_each(self.pmus.iter().filter(chosen), terms)
    }

    /// The PMUs that lack the event are left out, unless all do.
    fn on_each<'p>(
        &self,
        pmus: impl Iterator<Item = &'p Pmu>,
        terms: &[Term],
    ) -> Result<Vec<Resolved>, Problem> {
        let results: Vec<_> = pmus.map(|pmu| self.encode(pmu, terms)).collect();
        if results.iter().any(Result::is_ok) {
            Ok(results.into_iter().flatten().collect())
        } else {
            results.into_iter().collect()
        }
    }

    pub fn encode(&self, pmu: &Pmu, terms: &[Term]) -> Result<Resolved, Problem> {
        let mut resolved = self.on(pmu, Attr::new(pmu.kind, 0));
        for term in terms {
            let alias = term.value.is_none().then(|| pmu.alias(&term.key)).flatten();
            if alias.is_some() {
                resolved.scale = pmu.scale(&term.key).unwrap_or(1.0);
            }
            for term in alias.as_deref().unwrap_or(std::slice::from_ref(term)) {
                // An alias may suggest a sampling period, which is no part of the event.
                if term.key != "period" {
                    pmu.set(
                        &mut resolved.attr.config,
                        &term.key,
                        term.value.unwrap_or(1),
                    )
                    .map_err(|cause| {
                        Problem::unsupported(
                            cause,
                            hint(
                                &term.key,
                                pmu.fields()
                                    .into_iter()
                                    .chain(pmu.aliases())
                                    .filter(|name| *name != term.key),
                            ),
                        )
                    })?;
                }
            }
        }
        if self.known_missing(pmu, resolved.attr.config[0]) {
            return Err(Problem::unsupported(
                format!("{} does not implement it, and would count 0", pmu.name),
                SEE_LIST,
            ));
        }
        Ok(resolved)
    }

    /// An Arm core opens any code, but lists in sysfs which of the common ones (1 to 0x3f) it really counts.
    fn known_missing(&self, pmu: &Pmu, code: u64) -> bool {
        let has_code = |alias: &String| {
            pmu.alias(alias)
                .is_some_and(|terms| terms.iter().any(|term| term.value == Some(code)))
        };
        matches!(self.host.machine.chip, Chip::Arm { .. })
            && pmu.is_core()
            && (1..0x40).contains(&code)
            && !pmu.aliases().iter().any(has_code)
    }

    /// The generic names, whether or not they work here, and all that sysfs, tracefs and the vendor files name.
    pub fn entries(&self) -> Vec<Entry> {
        let entry = |name, origin| Entry {
            name,
            origin,
            unit: None,
        };
        let generic = generic_events().map(|(name, pmu, _)| {
            entry(
                name,
                if pmu == PERF_TYPE_SOFTWARE {
                    "software"
                } else {
                    "hardware"
                },
            )
        });
        let aliases = self.pmus.iter().flat_map(|pmu| {
            pmu.aliases().into_iter().map(|alias| Entry {
                unit: pmu.unit(&alias),
                ..entry(format!("{}/{alias}/", pmu.name), "pmu")
            })
        });
        let vendor = self
            .vendor()
            .names()
            .map(|name| entry(name.to_owned(), "vendor"));
        let tracepoints = self
            .host
            .tracepoint_names()
            .into_iter()
            .map(|name| entry(name, "tracepoint"));
        generic
            .chain(aliases)
            .chain(vendor)
            .chain(tracepoints)
            .collect()
    }

    /// What is wrong with the vendor files.
    pub fn file_problems(&self) -> &[Problem] {
        &self.vendor().problems
    }
}
