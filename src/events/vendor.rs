//! Vendors' event names, from Intel's perfmon and Arm's telemetry JSON files.

use std::collections::BTreeMap;
use std::io::Read;
use std::path::{Path, PathBuf};

use serde::Deserialize;

use crate::host::Chip;
use crate::model::Problem;
use crate::syntax::{Term, number};

const MAX_BYTES: u64 = 32 << 20;

/// The code that the kernel takes for an uncore PMU's fixed counter.
const UNCORE_FIXED: u64 = 0xff;
const INSTRUCTIONS_RETIRED: u64 = 0xc0;
const CORE_CYCLES: u64 = 0x3c;

/// An event in perf's terms.
#[derive(Clone, PartialEq)]
pub struct Encoding {
    /// A pattern for the PMU's name.
    pub pmu: String,
    pub terms: Vec<Term>,
}

#[derive(Deserialize)]
struct File {
    #[serde(rename = "Events")]
    intel: Option<Vec<IntelEvent>>,
    #[serde(rename = "events")]
    arm: Option<BTreeMap<String, ArmEvent>>,
    product_configuration: Option<ArmProduct>,
}

#[derive(Deserialize)]
struct ArmEvent {
    code: Option<String>,
}

#[derive(Deserialize)]
struct ArmProduct {
    part_num: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct IntelEvent {
    event_name: String,
    event_code: String,
    u_mask: String,
    u_mask_ext: String,
    counter_mask: String,
    invert: String,
    edge_detect: String,
    any_thread: String,
    port_mask: String,
    #[serde(rename = "FCMask")]
    fc_mask: String,
    ext_sel: String,
    #[serde(rename = "MSRIndex")]
    msr_index: String,
    #[serde(rename = "MSRValue")]
    msr_value: String,
    counter_type: String,
    unit: Option<String>,
}

/// Where two counters can count an event, a field lists a value for each. An empty field is 0.
fn first_value(field: &str) -> u64 {
    field.split(',').next().and_then(number).unwrap_or(0)
}

impl IntelEvent {
    fn pmu(&self) -> String {
        let Some(unit) = &self.unit else {
            return "cpu".into();
        };
        let unit = unit.split(' ').next().unwrap_or_default().to_lowercase();
        format!("uncore_{}", unit.replace("cbo", "cbox"))
    }

    /// The event code for a fixed counter, where the file gives one that only some kernels take.
    fn fixed_counter_code(&self) -> Option<u64> {
        if self.unit.is_some() {
            return (self.counter_type == "FIXED").then_some(UNCORE_FIXED);
        }
        match (first_value(&self.event_code), first_value(&self.u_mask)) {
            (0, 1) if !self.event_name.contains("PREC") => Some(INSTRUCTIONS_RETIRED),
            (0, 2) => Some(CORE_CYCLES),
            _ => None,
        }
    }

    /// `None` for the events of free-running counters.
    fn encoding(&self) -> Option<Encoding> {
        if self.counter_type == "FREERUN" {
            return None;
        }
        let mut event = first_value(&self.event_code) | first_value(&self.ext_sel) << 8;
        let mut umask = first_value(&self.u_mask);
        if let Some(code) = self.fixed_counter_code() {
            event = code;
            umask = 0;
        }
        let port_mask = first_value(&self.port_mask);
        let function_mask = first_value(&self.fc_mask);
        // An I/O event's extension only repeats its port and function masks.
        if port_mask == 0 && function_mask == 0 {
            umask |= first_value(&self.u_mask_ext) << 8;
        }
        let threshold = match self.unit {
            Some(_) => "thresh",
            None => "cmask",
        };
        let mut terms = vec![
            Term::new("event", event),
            Term::new("umask", umask),
            Term::new(threshold, first_value(&self.counter_mask)),
            Term::new("inv", first_value(&self.invert)),
            Term::new("edge", first_value(&self.edge_detect)),
            Term::new("any", first_value(&self.any_thread)),
            Term::new("ch_mask", port_mask),
            Term::new("fc_mask", function_mask),
        ];
        if first_value(&self.msr_index) != 0 {
            terms.push(Term::new("config1", first_value(&self.msr_value)));
        }
        terms.retain(|term| term.value != Some(0));
        Some(Encoding {
            pmu: self.pmu(),
            terms,
        })
    }
}

impl ArmEvent {
    fn encoding(&self) -> Option<Encoding> {
        let code = number(self.code.as_ref()?)?;
        Some(Encoding {
            pmu: "cpu".into(),
            terms: vec![Term::new("event", code)],
        })
    }
}

impl File {
    /// A file that names no part fits all.
    fn fits_arm_part(&self, part: u16) -> bool {
        let product = self.product_configuration.as_ref();
        product.is_none_or(|product| number(&product.part_num) == Some(part.into()))
    }
}

enum Definition {
    Known(Encoding),
    /// Two files give the name different encodings.
    Conflicting,
}

#[derive(Default)]
pub struct Vendor {
    /// By upper-case name.
    events: BTreeMap<String, Definition>,
    pub problems: Vec<Problem>,
}

/// The events of a file, or none if it is for another chip, so that one config serves a mixed fleet.
fn read(path: &Path, chip: Chip) -> anyhow::Result<Vec<(String, Encoding)>> {
    let mut text = String::new();
    let len = std::fs::File::open(path)?
        .take(MAX_BYTES + 1)
        .read_to_string(&mut text)?;
    anyhow::ensure!(
        len as u64 <= MAX_BYTES,
        "it is larger than the limit of 32 MiB"
    );
    let file: File = serde_json::from_str(text.trim_start_matches('\u{feff}'))?;
    anyhow::ensure!(
        file.intel.is_some() || file.arm.is_some(),
        "it has no list of events"
    );
    let mut events = Vec::new();
    match chip {
        Chip::Intel { .. } => {
            for event in file.intel.unwrap_or_default() {
                if let Some(encoding) = event.encoding() {
                    events.push((event.event_name, encoding));
                }
            }
        }
        Chip::Arm { part, .. } if file.fits_arm_part(part) => {
            for (name, event) in file.arm.unwrap_or_default() {
                if let Some(encoding) = event.encoding() {
                    events.push((name, encoding));
                }
            }
        }
        _ => {}
    }
    Ok(events)
}

impl Vendor {
    pub fn load(files: &[PathBuf], chip: Chip) -> Self {
        let mut vendor = Self::default();
        for path in files {
            match read(path, chip) {
                Ok(events) => {
                    for (name, encoding) in events {
                        vendor.define(name.to_uppercase(), encoding);
                    }
                }
                Err(error) => vendor.problems.push(Problem::unsupported(
                    format!("{}: {error}", path.display()),
                    "event_files takes the event files of Intel's perfmon and of Arm's telemetry solution",
                )),
            }
        }
        vendor
    }

    fn define(&mut self, name: String, encoding: Encoding) {
        let definition = match self.events.get(&name) {
            None => Definition::Known(encoding),
            Some(Definition::Known(known)) if *known == encoding => return,
            Some(_) => Definition::Conflicting,
        };
        self.events.insert(name, definition);
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.events.keys().map(String::as_str)
    }

    pub fn get(&self, name: &str) -> Result<Option<&Encoding>, Problem> {
        match self.events.get(&name.to_uppercase()) {
            Some(Definition::Known(encoding)) => Ok(Some(encoding)),
            Some(Definition::Conflicting) => Err(Problem::unsupported(
                "two event files give it different codes",
                "name only the files of this host's CPU model",
            )),
            // The name may be in a file that could not be read.
            None => match self.problems.first() {
                Some(problem) => Err(problem.clone()),
                None => Ok(None),
            },
        }
    }
}
