//! perf's event syntax: `cycles:u`, `r11`, `sched:sched_switch`, `cpu/event=0x3c,name=x/k`.

use std::str::FromStr;

use super::{GenericEvent, number};
use crate::model::{Attr, Flag};

const MAX_LEN: usize = 512;
/// The highest `precise_ip`, written `ppp`.
const MAX_PRECISE: u8 = 3;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct EventSpec {
    /// The `event` label: the `name=` term, or the event as it was spelt.
    pub label: String,
    pub body: Body,
    pub modifiers: Modifiers,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Body {
    Generic {
        pmu: u32,
        config: u64,
    },
    Raw(u64),
    Tracepoint {
        system: String,
        name: String,
    },
    /// The PMU's name may hold wildcards.
    Pmu {
        pmu: String,
        terms: Vec<Term>,
    },
    /// A sysfs alias or a vendor's name.
    Named(String),
}

/// `key=value`, or a bare word: an alias, or a field set to 1.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Term {
    pub key: String,
    pub value: Option<u64>,
}

impl Term {
    pub fn new(key: &str, value: u64) -> Self {
        Self {
            key: key.to_owned(),
            value: Some(value),
        }
    }

    pub fn bare(key: &str) -> Self {
        Self {
            key: key.to_owned(),
            value: None,
        }
    }

    /// Parses the text between the slashes, or an alias file of sysfs. Returns the `name=` term apart.
    pub fn list(text: &str) -> Result<(Vec<Self>, Option<String>), String> {
        let mut terms = Vec::new();
        let mut name = None;
        for term in text.split(',').map(str::trim) {
            if term.is_empty() {
                continue;
            }
            let (key, value) = match term.split_once('=') {
                Some((key, value)) => (key.trim(), Some(value.trim())),
                None => (term, None),
            };
            if !is_word(key) {
                return Err(format!("{term:?} is not a term such as event=0x11"));
            }
            let key = key.to_ascii_lowercase();
            match value {
                None => terms.push(Self::bare(&key)),
                Some(value) if key == "name" => name = Some(value.trim_matches('\'').to_owned()),
                // In an alias, `?` marks a field that the user must fill.
                Some("?") => {}
                Some(value) => {
                    let value = number(value)
                        .ok_or_else(|| format!("{key} needs a number, not {value:?}"))?;
                    terms.push(Self::new(&key, value));
                }
            }
        }
        if name.as_deref() == Some("") {
            return Err("name= is empty".into());
        }
        Ok((terms, name))
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Modifiers {
    pub user: bool,
    pub kernel: bool,
    pub hypervisor: bool,
    pub guest: bool,
    pub host: bool,
    pub precise: u8,
}

impl Modifiers {
    fn parse(text: &str) -> Option<Self> {
        let mut modifiers = Self::default();
        for letter in text.chars() {
            match letter {
                'u' | 'U' => modifiers.user = true,
                'k' | 'K' => modifiers.kernel = true,
                'h' => modifiers.hypervisor = true,
                'G' => modifiers.guest = true,
                'H' => modifiers.host = true,
                'p' if modifiers.precise < MAX_PRECISE => modifiers.precise += 1,
                _ => return None,
            }
        }
        Some(modifiers)
    }

    pub fn apply(self, attr: Attr) -> Attr {
        let mut flags = Vec::new();
        // Naming any privilege level excludes the others.
        if self.user || self.kernel || self.hypervisor {
            if !self.user {
                flags.push(Flag::ExcludeUser);
            }
            if !self.kernel {
                flags.push(Flag::ExcludeKernel);
            }
            if !self.hypervisor {
                flags.push(Flag::ExcludeHv);
            }
        }
        if self.guest && !self.host {
            flags.push(Flag::ExcludeHost);
        }
        if self.host && !self.guest {
            flags.push(Flag::ExcludeGuest);
        }
        attr.with(&flags).with_precise(self.precise)
    }
}

fn is_word(text: &str) -> bool {
    text.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_')
        && text
            .chars()
            .all(|c| c.is_ascii_alphanumeric() || "_-.".contains(c))
}

fn modifiers(text: &str) -> Result<Modifiers, String> {
    Modifiers::parse(text).ok_or_else(|| {
        format!("unknown modifier {text:?}; allowed are u, k, h, G, H and up to three p")
    })
}

fn pmu_event(text: &str, pmu: &str, rest: &str) -> Result<EventSpec, String> {
    let (terms, suffix) = rest
        .split_once('/')
        .ok_or("the closing / is missing; inside [ ], quote an event that holds commas")?;
    if !is_word(&pmu.replace(['*', '?'], "x")) {
        return Err(format!("{pmu:?} is not the name of a PMU"));
    }
    let (terms, name) = Term::list(terms)?;
    Ok(EventSpec {
        label: name.unwrap_or_else(|| text.to_owned()),
        body: Body::Pmu {
            pmu: pmu.to_ascii_lowercase(),
            terms,
        },
        modifiers: modifiers(suffix.strip_prefix(':').unwrap_or(suffix))?,
    })
}

fn plain_event(text: &str) -> Result<EventSpec, String> {
    let (name, suffix) = text.split_once(':').unwrap_or((text, ""));
    if !is_word(name) {
        return Err("expected a name, rNNN, system:tracepoint or pmu/terms/".into());
    }
    let lower = name.to_ascii_lowercase();
    if let Some(event) = GenericEvent::all().iter().find(|event| event.name == lower) {
        return Ok(EventSpec {
            label: format!("{lower}{}", &text[name.len()..]),
            body: Body::Generic {
                pmu: event.attr_type,
                config: event.config,
            },
            modifiers: modifiers(suffix)?,
        });
    }
    let body = match raw_config(&lower) {
        Some(config) => Body::Raw(config),
        None if Modifiers::parse(suffix).is_some() => Body::Named(name.to_owned()),
        None => return tracepoint_event(text, name, suffix),
    };
    Ok(EventSpec {
        label: text.to_owned(),
        body,
        modifiers: modifiers(suffix)?,
    })
}

/// Reads `r1a8`.
fn raw_config(name: &str) -> Option<u64> {
    let digits = name.strip_prefix('r')?.trim_start_matches("0x");
    u64::from_str_radix(digits, 16).ok()
}

fn tracepoint_event(text: &str, system: &str, rest: &str) -> Result<EventSpec, String> {
    let (name, suffix) = rest.split_once(':').unwrap_or((rest, ""));
    if !is_word(name) {
        return Err(format!("{name:?} is not the name of a tracepoint"));
    }
    Ok(EventSpec {
        label: text.to_owned(),
        body: Body::Tracepoint {
            system: system.to_owned(),
            name: name.to_owned(),
        },
        modifiers: modifiers(suffix)?,
    })
}

impl FromStr for EventSpec {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim();
        if text.len() > MAX_LEN {
            return Err(format!("an event has at most {MAX_LEN} bytes"));
        }
        match text.split_once('/') {
            Some((pmu, rest)) => pmu_event(text, pmu, rest),
            None => plain_event(text),
        }
        .map_err(|reason| format!("event {text:?}: {reason}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(text: &str) -> EventSpec {
        text.parse().unwrap()
    }

    #[test]
    fn generic_names_are_read_in_any_case() {
        let spec = parse("LLC-Load-Misses:u");
        assert_eq!(
            (spec.label.as_str(), &spec.body),
            (
                "llc-load-misses:u",
                &Body::Generic {
                    pmu: 3,
                    config: 0x10002
                }
            )
        );
        assert_eq!(spec.modifiers.apply(Attr::default()).flags, 0b110_0000);
        assert_eq!(
            parse("cycles:k").modifiers.apply(Attr::default()).flags,
            0b101_0000
        );
        assert_eq!(
            parse("Cgroup-Switches").body,
            Body::Generic { pmu: 1, config: 11 }
        );
    }

    #[test]
    fn each_form_is_told_apart() {
        assert_eq!(parse("r1A8:k").body, Body::Raw(0x1a8));
        assert_eq!(
            parse("INST_RETIRED.ANY:u").body,
            Body::Named("INST_RETIRED.ANY".into())
        );
        assert_eq!(
            parse("sched:sched_switch").body,
            Body::Tracepoint {
                system: "sched".into(),
                name: "sched_switch".into()
            }
        );
        let spec = parse("uncore_imc_*/event=0x5, edge,name=reads/u");
        let terms = vec![
            Term {
                key: "event".into(),
                value: Some(5),
            },
            Term {
                key: "edge".into(),
                value: None,
            },
        ];
        assert_eq!(
            (spec.label.as_str(), spec.body),
            (
                "reads",
                Body::Pmu {
                    pmu: "uncore_imc_*".into(),
                    terms
                }
            )
        );
    }

    #[test]
    fn mistakes_are_named() {
        for (text, reason) in [
            ("cycles:x", "modifier"),
            ("cpu/event=1", "closing /"),
            ("cpu/event=z/", "number"),
            ("a:..", "tracepoint"),
            ("", "expected"),
        ] {
            assert!(
                text.parse::<EventSpec>().unwrap_err().contains(reason),
                "{text}"
            );
        }
    }

    #[test]
    fn a_label_without_a_name_term_parses_to_the_same_event() {
        for text in crate::syntax::jumbles(&[
            "Cycles", "r", "1", "/", ":", "=", ",", "u", "p", "é", "0x", "*", "cpu",
        ]) {
            if let Ok(spec) = text.parse::<EventSpec>() {
                assert_eq!(parse(&spec.label), spec, "{text}");
            }
        }
    }
}
