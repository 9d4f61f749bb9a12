//! Finds the attrs that count an event on this host.

use std::cell::OnceCell;
use std::ops::Range;
use std::path::PathBuf;

use perf_event_open_sys::bindings::{PERF_TYPE_RAW, PERF_TYPE_SOFTWARE, PERF_TYPE_TRACEPOINT};

use super::vendor::Vendor;
use crate::host::{Chip, Host, Pmu};
use crate::model::{Attr, Problem};
use crate::syntax::{Body, CpuList, EventSpec, GenericEvent, NameGlob, Term, nearest};

const SEE_LIST: &str = "`pmuscope list` shows the events of this host";

/// The codes of Arm's common events. A core lists in sysfs those of them that it has.
const ARM_COMMON_EVENTS: Range<u64> = 1..0x40;
const ARM_LATER_EVENTS: Range<u64> = 0x39..0x40;
/// On a hybrid CPU, the upper half of a generic event's `config` names the PMU.
const PMU_TYPE_SHIFT: u32 = 32;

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

impl Resolved {
    fn anywhere(attr: Attr) -> Self {
        Self {
            attr,
            scale: 1.0,
            home: Home::Anywhere,
        }
    }
}

/// What defines an event's name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::IntoStaticStr)]
#[strum(serialize_all = "lowercase")]
pub enum Origin {
    Hardware,
    Software,
    Pmu,
    Vendor,
    Tracepoint,
}

/// A name that [`Resolver::resolve`] may know.
#[derive(Clone, Debug)]
pub struct Entry {
    pub name: String,
    pub origin: Origin,
    pub unit: Option<String>,
}

impl Entry {
    fn new(name: String, origin: Origin) -> Self {
        Self {
            name,
            origin,
            unit: None,
        }
    }

    /// The name without its PMU: `cas` for `uncore_imc_0/cas/`.
    fn bare_name(&self) -> &str {
        self.name.split('/').nth(1).unwrap_or(&self.name)
    }
}

pub struct Resolver<'a> {
    host: &'a Host,
    pmus: Vec<Pmu>,
    files: &'a [PathBuf],
    vendor: OnceCell<Vendor>,
}

fn hint<S: AsRef<str>>(word: &str, candidates: impl IntoIterator<Item = S>) -> String {
    match nearest(word, candidates) {
        Some(name) => format!("did you mean {}?", name.as_ref()),
        None => SEE_LIST.into(),
    }
}

/// As in perf, `imc` also finds `uncore_imc_0`.
fn pmu_matches(pattern: &str, name: &str) -> bool {
    // Free-running PMUs count the same traffic again, so they must be asked for.
    if name.contains("free_running") && !pattern.contains("free") {
        return false;
    }
    let without_number = name
        .trim_end_matches(|c: char| c.is_ascii_digit())
        .trim_end_matches('_');
    let glob = NameGlob::new(pattern);
    [name, without_number].into_iter().any(|name| {
        let without_prefix = name.strip_prefix("uncore_").unwrap_or(name);
        glob.matches(name) || glob.matches(without_prefix)
    })
}

/// Sets the field of the attr that a term names.
fn set_field(pmu: &Pmu, attr: &mut Attr, term: &Term) -> Result<(), Problem> {
    // An alias may suggest a sampling period, which is no part of the event.
    if term.key == "period" {
        return Ok(());
    }
    let value = term.value.unwrap_or(1);
    pmu.set(&mut attr.config, &term.key, value)
        .map_err(|cause| {
            let known = pmu.fields().into_iter().chain(pmu.aliases());
            let others = known.filter(|name| *name != term.key);
            Problem::unsupported(cause, hint(&term.key, others))
        })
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

    fn is_hybrid(&self) -> bool {
        self.cores().count() > 1
    }

    fn on_pmu(&self, pmu: &Pmu, attr: Attr) -> Resolved {
        let home = match (&pmu.cpus, &pmu.cpumask) {
            (Some(cpus), _) if self.is_hybrid() => Home::Cores {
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
        let mut found = match &spec.body {
            Body::Generic { pmu, config } => self.generic(*pmu, *config),
            Body::Raw(config) => self.raw(*config)?,
            Body::Tracepoint { system, name } => {
                vec![Resolved::anywhere(self.tracepoint(system, name)?)]
            }
            Body::Pmu { pmu, terms } => self.encode_on_matching(pmu, terms)?,
            Body::Named(name) => self.named(name)?,
        };
        for resolved in &mut found {
            resolved.attr = spec.modifiers.apply(resolved.attr);
        }
        Ok(found)
    }

    fn generic(&self, attr_type: u32, config: u64) -> Vec<Resolved> {
        if attr_type == PERF_TYPE_SOFTWARE || !self.is_hybrid() {
            return vec![Resolved::anywhere(Attr::new(attr_type, config))];
        }
        let on_core = |core: &Pmu| {
            let config = config | u64::from(core.kind) << PMU_TYPE_SHIFT;
            self.on_pmu(core, Attr::new(attr_type, config))
        };
        self.cores().map(on_core).collect()
    }

    fn raw(&self, config: u64) -> Result<Vec<Resolved>, Problem> {
        if self.cores().count() == 0 {
            return Ok(vec![Resolved::anywhere(Attr::new(PERF_TYPE_RAW, config))]);
        }
        self.encode_on_each(self.cores(), &[Term::new("config", config)])
    }

    pub fn tracepoint(&self, system: &str, name: &str) -> Result<Attr, Problem> {
        let Some(events) = self.host.tracepoints() else {
            return Err(Problem::unsupported(
                "tracefs is not mounted, or not readable",
                "mount it with `mount -t tracefs tracefs /sys/kernel/tracing`, and in a container mount that folder too",
            ));
        };
        if let Ok(id) = std::fs::read_to_string(events.join(system).join(name).join("id"))
            && let Ok(id) = id.trim().parse()
        {
            return Ok(Attr::new(PERF_TYPE_TRACEPOINT, id));
        }
        let full_name = format!("{system}:{name}");
        Err(Problem::unsupported(
            format!("this kernel has no tracepoint {full_name}"),
            hint(&full_name, self.host.tracepoint_names()),
        ))
    }

    /// A name is an alias of the core PMUs, else one of other PMUs, else a vendor's.
    fn named(&self, name: &str) -> Result<Vec<Resolved>, Problem> {
        let with_alias = self.pmus.iter().filter(|pmu| pmu.alias(name).is_some());
        let (cores, others): (Vec<_>, Vec<_>) = with_alias.partition(|pmu| pmu.is_core());
        let pmus = if cores.is_empty() { others } else { cores };
        if !pmus.is_empty() {
            return self.encode_on_each(pmus, &[Term::bare(name)]);
        }
        if let Some(encoding) = self.vendor().get(name)? {
            return self.encode_on_matching(&encoding.pmu, &encoding.terms);
        }
        Err(Problem::unsupported(
            "no event has this name here",
            hint(name, self.entries().iter().map(Entry::bare_name)),
        ))
    }

    /// `cpu` stands for the core PMUs, whatever their names.
    fn encode_on_matching(&self, pattern: &str, terms: &[Term]) -> Result<Vec<Resolved>, Problem> {
        let matches = |pmu: &&Pmu| match pattern {
            "cpu" => pmu.is_core(),
            _ => pmu_matches(pattern, &pmu.name),
        };
        let pmus: Vec<_> = self.pmus.iter().filter(matches).collect();
        if pmus.is_empty() {
            return Err(Problem::unsupported(
                format!("this host has no PMU {pattern}"),
                hint(pattern, self.pmus.iter().map(|pmu| &pmu.name)),
            ));
        }
        self.encode_on_each(pmus, terms)
    }

    /// The PMUs that lack the event are left out, unless all do.
    fn encode_on_each<'p>(
        &self,
        pmus: impl IntoIterator<Item = &'p Pmu>,
        terms: &[Term],
    ) -> Result<Vec<Resolved>, Problem> {
        let mut found = Vec::new();
        let mut first_problem = None;
        for pmu in pmus {
            match self.encode(pmu, terms) {
                Ok(resolved) => found.push(resolved),
                Err(problem) => first_problem = first_problem.or(Some(problem)),
            }
        }
        match first_problem {
            Some(problem) if found.is_empty() => Err(problem),
            _ => Ok(found),
        }
    }

    pub fn encode(&self, pmu: &Pmu, terms: &[Term]) -> Result<Resolved, Problem> {
        let mut resolved = self.on_pmu(pmu, Attr::new(pmu.kind, 0));
        for term in terms {
            if term.value.is_none()
                && let Some(alias_terms) = pmu.alias(&term.key)
            {
                resolved.scale = pmu.scale(&term.key).unwrap_or(1.0);
                for alias_term in &alias_terms {
                    set_field(pmu, &mut resolved.attr, alias_term)?;
                }
            } else {
                set_field(pmu, &mut resolved.attr, term)?;
            }
        }
        if self.is_unimplemented(pmu, resolved.attr.config[0]) {
            return Err(Problem::unsupported(
                format!("{} does not implement it, and would count 0", pmu.name),
                SEE_LIST,
            ));
        }
        Ok(resolved)
    }

    /// An Arm core opens any code, even that of a common event which it does not count.
    fn is_unimplemented(&self, pmu: &Pmu, code: u64) -> bool {
        let has_code = |alias: &String| {
            let terms = pmu.alias(alias).unwrap_or_default();
            terms.iter().any(|term| term.value == Some(code))
        };
        // `caps/slots` came with the names of the later events, in Linux 5.10.
        let may_be_unlisted = ARM_LATER_EVENTS.contains(&code) && pmu.capability("slots").is_none();
        matches!(self.host.machine.chip, Chip::Arm { .. })
            && !may_be_unlisted
            && pmu.is_core()
            && ARM_COMMON_EVENTS.contains(&code)
            && !pmu.aliases().iter().any(has_code)
    }

    /// The generic names, whether or not they work here, and all that sysfs, tracefs and the vendor files name.
    pub fn entries(&self) -> Vec<Entry> {
        let mut entries = Vec::new();
        for event in GenericEvent::all() {
            let origin = match event.attr_type {
                PERF_TYPE_SOFTWARE => Origin::Software,
                _ => Origin::Hardware,
            };
            entries.push(Entry::new(event.name, origin));
        }
        for pmu in &self.pmus {
            for alias in pmu.aliases() {
                entries.push(Entry {
                    name: format!("{}/{alias}/", pmu.name),
                    origin: Origin::Pmu,
                    unit: pmu.unit(&alias),
                });
            }
        }
        for name in self.vendor().names() {
            entries.push(Entry::new(name.to_owned(), Origin::Vendor));
        }
        for name in self.host.tracepoint_names() {
            entries.push(Entry::new(name, Origin::Tracepoint));
        }
        entries
    }

    /// What is wrong with the vendor files.
    pub fn file_problems(&self) -> &[Problem] {
        &self.vendor().problems
    }
}
