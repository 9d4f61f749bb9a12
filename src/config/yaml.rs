//! The one place that reads YAML.

use std::io::Read;
use std::path::Path;

use serde::de::DeserializeOwned;

const MAX_BYTES: u64 = 1 << 20;

/// Reads a settings file of at most 1 MiB.
pub fn read_text(path: &Path) -> Result<String, String> {
    let mut bytes = Vec::new();
    let read =
        std::fs::File::open(path).and_then(|file| file.take(MAX_BYTES + 1).read_to_end(&mut bytes));
    if read.map_err(|error| error.to_string())? as u64 > MAX_BYTES {
        return Err("the file is larger than the limit of 1 MiB".into());
    }
    String::from_utf8(bytes).map_err(|error| format!("the file must be saved as UTF-8: {error}"))
}

/// An error names the key and its line. It never quotes the file, whose other lines may hold secrets.
pub fn parse_yaml<T: DeserializeOwned + Default>(text: &str) -> Result<T, String> {
    let options = serde_saphyr::options! {
        strict_booleans: true,
        with_snippet: false,
        budget: serde_saphyr::budget! { enforce_alias_anchor_ratio: false },
    };
    let mut track = serde_path_to_error::Track::new();
    let parsed = serde_saphyr::with_deserializer_from_str_with_options(text, options, |yaml| {
        <Option<T> as serde::Deserialize>::deserialize(serde_path_to_error::Deserializer::new(
            yaml, &mut track,
        ))
    });
    parsed.map(Option::unwrap_or_default).map_err(|error| {
        let mut reason = error.render_with_formatter(&serde_saphyr::UserMessageFormatter);
        for number in ["invalid u16", "invalid u32", "invalid u64", "invalid usize"] {
            reason = reason.replace(number, "expected a whole number in range, without quotes,");
        }
        if let Some(line) = text.lines().position(|line| line.contains('\u{a0}')) {
            reason += &format!(
                " (line {} has a no-break space, which YAML does not take for a space)",
                line + 1
            );
        }
        // `value` is the field through which a setting learns its line.
        match track.path().to_string().replace(".value", "").as_str() {
            "." => reason,
            key => format!("{key}: {reason}"),
        }
    })
}
