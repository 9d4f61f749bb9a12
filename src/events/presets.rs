//! A group's events and formulas on this chip: its own, or those of a preset's row.

use std::collections::BTreeMap;

use serde::Deserialize;

use crate::config::{Group, Preset, parse_yaml};
use crate::host::Chip;
use crate::model::{Problem, State};
use crate::syntax::{EventSpec, Formula};

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct Table {
    chips: BTreeMap<String, ChipRow>,
    presets: Vec<Row>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct ChipRow {
    arm: Vec<ArmPart>,
    max_revision: Option<u8>,
    /// Models of family 6.
    intel: Vec<u32>,
    amd: Vec<AmdModels>,
    /// The one core type that has the events.
    pmu: Option<String>,
}

#[derive(Deserialize, PartialEq)]
#[serde(deny_unknown_fields)]
struct ArmPart {
    implementer: u8,
    part: u16,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct AmdModels {
    family: u32,
    first: u32,
    last: u32,
}

impl ChipRow {
    fn matches(&self, chip: Chip) -> bool {
        match chip {
            Chip::Arm {
                implementer,
                part,
                revision,
            } => {
                self.arm.contains(&ArmPart { implementer, part })
                    && self.max_revision.is_none_or(|max| revision <= max)
            }
            Chip::Intel { family, model } => family == 6 && self.intel.contains(&model),
            Chip::Amd { family, model } => self.amd.iter().any(|models| {
                models.family == family && (models.first..=models.last).contains(&model)
            }),
            Chip::Unknown => false,
        }
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Row {
    preset: Preset,
    /// Without it, the row fits every chip.
    chips: Option<Vec<String>>,
    events: Vec<EventSpec>,
    derived: BTreeMap<String, Formula>,
}

#[derive(Clone, Debug, Default)]
pub struct Recipe {
    pub events: Vec<EventSpec>,
    pub derived: BTreeMap<String, Formula>,
    /// On a hybrid CPU, the one core type to count on.
    pub only_pmu: Option<String>,
}

impl Preset {
    /// The first row that fits the chip.
    pub fn recipe(self, chip: Chip) -> Result<Recipe, Problem> {
        let table: Table = parse_yaml(include_str!("presets.yaml"))
            .map_err(|error| Problem::new(State::Failed, error, "report this bug"))?;
        for row in table.presets.into_iter().filter(|row| row.preset == self) {
            let mut only_pmu = None;
            if let Some(names) = &row.chips {
                let mut chips = names.iter().filter_map(|name| table.chips.get(name));
                let Some(matching) = chips.find(|row| row.matches(chip)) else {
                    continue;
                };
                only_pmu = matching.pmu.clone();
            }
            return Ok(Recipe {
                events: row.events,
                derived: row.derived,
                only_pmu,
            });
        }
        Err(Problem::unsupported(
            format!(
                "the preset {} has no events for this CPU model",
                self.word()
            ),
            "give this chip's events and formulas in a group of your own",
        ))
    }
}

/// A group's own events and formulas, after those of its preset.
pub fn recipe(group: &Group, chip: Chip) -> Result<Recipe, Problem> {
    let mut recipe = match group.preset {
        Some(preset) => preset.recipe(chip)?,
        None => Recipe::default(),
    };
    for event in group.events.iter() {
        recipe.events.push(event.value.clone());
    }
    for (name, formula) in &group.derived {
        recipe.derived.insert(name.0.clone(), formula.value.clone());
    }
    Ok(recipe)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_row_names_known_chips_and_uses_only_its_own_events() {
        let table: Table = parse_yaml(include_str!("presets.yaml")).unwrap();
        for row in &table.presets {
            for chip in row.chips.iter().flatten() {
                assert!(table.chips.contains_key(chip), "{chip}");
            }
            for input in row.derived.values().flat_map(Formula::inputs) {
                let is_event = row.events.iter().any(|event| event.label == input);
                let is_known = is_event || input == Formula::DURATION;
                assert!(is_known, "{input} in {:?}", row.chips);
            }
        }
        for preset in Preset::ALL {
            let has_row = table.presets.iter().any(|row| row.preset == *preset);
            assert!(has_row, "{preset:?}");
        }
    }
}
