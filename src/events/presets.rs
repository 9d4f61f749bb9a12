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
    /// Implementers and parts.
    arm: Vec<(u8, u16)>,
    max_revision: Option<u8>,
    /// Models of family 6.
    intel: Vec<u32>,
    /// Families, with their first and last models.
    amd: Vec<(u32, u32, u32)>,
    /// The one core type that has the events.
    pmu: Option<String>,
}

impl ChipRow {
    fn matches(&self, chip: Chip) -> bool {
        match chip {
            Chip::Arm {
                implementer,
                part,
                revision,
            } => {
                self.arm.contains(&(implementer, part))
                    && self.max_revision.is_none_or(|max| revision <= max)
            }
            Chip::Intel { family, model } => family == 6 && self.intel.contains(&model),
            Chip::Amd { family, model } => self
                .amd
                .iter()
                .any(|row| row.0 == family && (row.1..=row.2).contains(&model)),
            Chip::Unknown => false,
        }
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Row {
    preset: Preset,
    /// None is every chip.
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
        let fitting = table
            .presets
            .into_iter()
            .filter(|row| row.preset == self)
            .find_map(|row| {
                let only_pmu = match &row.chips {
                    Some(names) => names
                        .iter()
                        .filter_map(|name| table.chips.get(name))
                        .find(|row| row.matches(chip))?
                        .pmu
                        .clone(),
                    None => None,
                };
                Some(Recipe {
                    events: row.events,
                    derived: row.derived,
                    only_pmu,
                })
            });
        let remedy = "give this chip's events and formulas in a group of your own";
        fitting.ok_or_else(|| {
            Problem::unsupported(
                format!(
                    "the preset {} has no events for this CPU model",
                    self.word()
                ),
                remedy,
            )
        })
    }
}

pub fn recipe(group: &Group, chip: Chip) -> Result<Recipe, Problem> {
    let mut recipe = group
        .preset
        .map_or(Ok(Recipe::default()), |preset| preset.recipe(chip))?;
    recipe
        .events
        .extend(group.events.iter().map(|event| event.value.clone()));
    recipe.derived.extend(
        group
            .derived
            .iter()
            .map(|(name, formula)| (name.0.clone(), formula.value.clone())),
    );
    Ok(recipe)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_row_names_known_chips_and_uses_only_its_own_events() {
        let table: Table = parse_yaml(include_str!("presets.yaml")).unwrap();
        for row in &table.presets {
            assert!(
                row.chips
                    .iter()
                    .flatten()
                    .all(|chip| table.chips.contains_key(chip)),
                "{:?}",
                row.chips
            );
            for input in row
                .derived
                .values()
                .flat_map(Formula::inputs)
                .filter(|input| *input != Formula::DURATION)
            {
                assert!(
                    row.events.iter().any(|event| event.label == input),
                    "{input} in {:?}",
                    row.chips
                );
            }
        }
        assert!(
            Preset::ALL
                .iter()
                .all(|preset| table.presets.iter().any(|row| row.preset == *preset))
        );
    }
}
