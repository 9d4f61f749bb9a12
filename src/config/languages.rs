//! The language runtimes whose processes' memory is read.

use std::str::FromStr;

use super::list::ListItem;
use super::read::text_settings;
use crate::model::Language;

impl FromStr for Language {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match &*text.trim().to_lowercase() {
            "jvm" | "java" => Ok(Self::Jvm),
            "python" => Ok(Self::Python),
            "node" | "nodejs" => Ok(Self::Node),
            _ => Err(format!(
                "{text:?} is not one of jvm, python, node; write [] for none"
            )),
        }
    }
}

impl ListItem for Language {}

text_settings!(Language: {"enum": ["jvm", "python", "node"]});
