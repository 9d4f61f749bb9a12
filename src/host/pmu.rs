//! The PMUs that sysfs describes.

use std::path::PathBuf;

use super::{Host, list, read};
use crate::syntax::{CpuList, Term, number};

#[derive(Clone, Debug)]
pub struct Pmu {
    pub name: String,
    /// The attr's `type`.
    pub kind: u32,
    /// The cores that it counts, if only some.
    pub cpus: Option<CpuList>,
    /// For a PMU outside the cores, the CPUs to open it on: one for each instance.
    pub cpumask: Option<CpuList>,
    folder: PathBuf,
}

impl Host {
    pub fn pmus(&self) -> Vec<Pmu> {
        let devices = self.sys.join("bus/event_source/devices");
        let pmu = |name: String| {
            let folder = devices.join(&name);
            let cpus = |file| read(folder.join(file)).and_then(|list| list.parse().ok());
            Some(Pmu {
                kind: read(folder.join("type"))?.parse().ok()?,
                cpus: cpus("cpus"),
                cpumask: cpus("cpumask"),
                name,
                folder,
            })
        };
        list(&devices).into_iter().filter_map(pmu).collect()
    }

    /// One PMU, or one for each core type of a hybrid CPU.
    pub fn core_pmus(&self) -> Vec<Pmu> {
        self.pmus().into_iter().filter(Pmu::is_core).collect()
    }
}

impl Pmu {
    pub fn is_core(&self) -> bool {
        self.name == "cpu" || self.cpus.is_some()
    }

    pub fn capability(&self, name: &str) -> Option<u64> {
        number(&read(self.folder.join("caps").join(name))?)
    }

    pub fn fields(&self) -> Vec<String> {
        list(self.folder.join("format"))
    }

    pub fn has_field(&self, field: &str) -> bool {
        self.folder.join("format").join(field).exists()
    }

    pub fn aliases(&self) -> Vec<String> {
        let mut names = list(self.folder.join("events"));
        names.retain(|name| {
            ![".scale", ".unit", ".per-pkg", ".snapshot"]
                .iter()
                .any(|suffix| name.ends_with(suffix))
        });
        names
    }

    fn alias_file(&self, alias: &str, suffix: &str) -> Option<String> {
        let file = |name: &str| read(self.folder.join("events").join(format!("{name}{suffix}")));
        if let Some(text) = file(alias) {
            return Some(text);
        }
        let aliases = self.aliases();
        let in_other_case = aliases
            .iter()
            .find(|name| name.eq_ignore_ascii_case(alias))?;
        file(in_other_case)
    }

    pub fn alias(&self, alias: &str) -> Option<Vec<Term>> {
        Term::list(&self.alias_file(alias, "")?)
            .ok()
            .map(|(terms, _)| terms)
    }

    /// What one count of an alias is worth in its unit.
    pub fn scale(&self, alias: &str) -> Option<f64> {
        self.alias_file(alias, ".scale")?
            .parse()
            .ok()
            .filter(|scale: &f64| scale.is_normal() && *scale > 0.0)
    }

    pub fn unit(&self, alias: &str) -> Option<String> {
        self.alias_file(alias, ".unit")
    }

    /// Writes a value into the bits that the field's format names, such as `config:0-7,32-35`.
    pub fn set(&self, config: &mut [u64; 5], field: &str, value: u64) -> Result<(), String> {
        let text = match read(self.folder.join("format").join(field)) {
            Some(text) => text,
            None if field.starts_with("config") => format!("{field}:0-63"),
            None => {
                let fields = self.fields().join(", ");
                return Err(format!(
                    "{} has no field {field}; it has {fields}",
                    self.name
                ));
            }
        };
        let Some(format) = Format::parse(&text).filter(|format| format.word < config.len()) else {
            return Err(format!(
                "{} gives {field} the unknown format {text:?}",
                self.name
            ));
        };
        let width = format.bits.len() as u32;
        if value.checked_shr(width).is_some_and(|excess| excess != 0) {
            return Err(format!(
                "{value:#x} does not fit the {width} bits of {field}"
            ));
        }
        let word = &mut config[format.word];
        for (from, to) in format.bits.into_iter().enumerate() {
            let bit = (value >> from) & 1;
            *word = (*word & !(1 << to)) | (bit << to);
        }
        Ok(())
    }
}

/// Where a field lies in the attr.
struct Format {
    /// 0 for `config`, 1 for `config1`, and so on.
    word: usize,
    /// From the field's lowest bit to its highest.
    bits: Vec<u32>,
}

impl Format {
    fn parse(text: &str) -> Option<Self> {
        let (word, ranges) = text.strip_prefix("config")?.split_once(':')?;
        let word = if word.is_empty() {
            0
        } else {
            word.parse().ok()?
        };
        // Ranges of bits are spelt as those of CPUs are.
        let ranges: CpuList = ranges.parse().ok()?;
        let bits: Vec<u32> = ranges.iter().map(|bit| bit.0).collect();
        let fits = bits.iter().all(|bit| *bit < u64::BITS);
        fits.then_some(Self { word, bits })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_is_spread_over_split_bit_ranges() {
        let cpu = |file| format!("sys/bus/event_source/devices/cpu/{file}");
        let root = crate::host::fake_root([
            (cpu("type"), "4\n"),
            (cpu("format/event"), "config:0-7,32-35\n"),
            (cpu("format/ldlat"), "config1:0-15\n"),
        ]);
        let pmu = &Host::under(root.path()).core_pmus()[0];
        let mut config = [0x0f, 0, 0, 0, 0];
        pmu.set(&mut config, "event", 0x1a0).unwrap();
        pmu.set(&mut config, "ldlat", 30).unwrap();
        pmu.set(&mut config, "config2", u64::MAX).unwrap();
        assert_eq!(config, [0x1_0000_00a0, 30, u64::MAX, 0, 0]);
        assert!(
            pmu.set(&mut config, "event", 0x1000)
                .unwrap_err()
                .contains("12 bits")
        );
        assert!(
            pmu.set(&mut config, "umask", 1)
                .unwrap_err()
                .contains("event, ldlat")
        );
    }
}
