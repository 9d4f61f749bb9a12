//! Vendors' event names, from Intel's perfmon and Arm's telemetry JSON files.

use std::collections::BTreeMap;
use std::io::Read;
use std::path::{Path, PathBuf};

use serde::Deserialize;

use crate::host::Chip;
use crate::model::Problem;
use crate::syntax::{Term, number};

const MAX_BYTES: u64 = 32 << 20;

/// A PMU pattern and the terms.
type Encoding = (String, Vec<Term>);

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

impl IntelEvent {
    fn encoding(&self) -> Option<Encoding> {
        // Where two counters can count an event, a field lists a value for each.
        let first = |field: &str| field.split(',').next().and_then(number).unwrap_or(0);
        let (event, umask) = match (
            &self.unit,
            first(&self.event_code),
            first(&self.u_mask),
            self.counter_type.as_str(),
        ) {
            (_, _, _, "FREERUN") => return None,
            (Some(_), _, _, "FIXED") => (0xff, 0),
            // The files give the first two fixed counters codes that only some kernels take.
            (None, 0, 1, _) if !self.event_name.contains("PREC") => (0xc0, 0),
            (None, 0, 2, _) => (0x3c, 0),
            (_, event, umask, _) => (event | first(&self.ext_sel) << 8, umask),
        };
        // An I/O event's extension repeats its port and function masks.
        let extension = if first(&self.port_mask) | first(&self.fc_mask) == 0 {
            first(&self.u_mask_ext)
        } else {
            0
        };
        let fields = [
            ("event", event),
            ("umask", umask | extension << 8),
            (
                if self.unit.is_some() {
                    "thresh"
                } else {
                    "cmask"
                },
                first(&self.counter_mask),
            ),
            ("inv", first(&self.invert)),
            ("edge", first(&self.edge_detect)),
            ("any", first(&self.any_thread)),
            ("ch_mask", first(&self.port_mask)),
            ("fc_mask", first(&self.fc_mask)),
            (
                "config1",
                if first(&self.msr_index) == 0 {
                    0
                } else {
                    first(&self.msr_value)
                },
            ),
        ];
        let terms = fields
            .iter()
            .filter(|field| field.1 != 0)
            .map(|(key, value)| Term {
                key: (*key).into(),
                value: Some(*value),
            });
        let unit = self
            .unit
            .as_ref()
            .map(|unit| unit.split(' ').next().unwrap_or_default().to_lowercase());
        Some((
            unit.map_or("cpu".into(), |unit| {
                format!("uncore_{}", unit.replace("cbo", "cbox"))
            }),
            terms.collect(),
        ))
    }
}

#[derive(Default)]
pub struct Vendor {
    /// By upper-case name. `None` where two files disagree.
    events: BTreeMap<String, Option<Encoding>>,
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
    let for_part = |part: u16| {
        file.product_configuration
            .as_ref()
            .is_none_or(|product| number(&product.part_num) == Some(part.into()))
    };
    Ok(match (file.intel, file.arm, chip) {
        (None, None, _) => anyhow::bail!("it has no list of events"),
        (Some(events), _, Chip::Intel { .. }) => events
            .iter()
            .filter_map(|event| Some((event.event_name.clone(), event.encoding()?)))
            .collect(),
        (_, Some(events), Chip::Arm { part, .. }) if for_part(part) => {
            let encoding = |event: ArmEvent| {
                Some((
                    "cpu".into(),
                    vec![Term {
                        key: "event".into(),
                        value: Some(number(&event.code?)?),
                    }],
                ))
            };
            events
                .into_iter()
                .filter_map(|(name, event)| Some((name, encoding(event)?)))
                .collect()
        }
        _ => Vec::new(),
    })
}

impl Vendor {
    pub fn load(files: &[PathBuf], chip: Chip) -> Self {
        let mut vendor = Self::default();
        for path in files {
            let events = read(path, chip).unwrap_or_else(|error| {
                let remedy = "event_files takes the event files of Intel's perfmon and of Arm's telemetry solution";
                vendor.problems.push(Problem::unsupported(format!("{}: {error}", path.display()), remedy));
                Vec::new()
            });
            for (name, encoding) in events {
                let known = vendor
                    .events
                    .entry(name.to_uppercase())
                    .or_insert_with(|| Some(encoding.clone()));
                known.take_if(|known| *known != encoding);
            }
        }
        vendor
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.events.keys().map(String::as_str)
    }

    pub fn get(&self, name: &str) -> Result<Option<&Encoding>, Problem> {
        match self.events.get(&name.to_uppercase()) {
            Some(None) => Err(Problem::unsupported(
                "two event files give it different codes",
                "name only the files of this host's CPU model",
            )),
            Some(found) => Ok(found.as_ref()),
            None => self.problems.first().cloned().map_or(Ok(None), Err),
        }
    }
}
