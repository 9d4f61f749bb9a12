//! Names, cut to the length of a label.

use crate::model::Text;

/// The longest `function` or `module` label, in bytes.
const MAX_LABEL: usize = 200;
/// A `~` and eight hexadecimal digits.
const CHECKSUM_LENGTH: usize = 9;

/// Cuts a long name, and ends it with a checksum of the whole so that it stays apart from others.
pub fn label(name: &Text) -> Text {
    if name.len() <= MAX_LABEL {
        return name.clone();
    }
    let kept = &name[..name.floor_char_boundary(MAX_LABEL - CHECKSUM_LENGTH)];
    let checksum = crc32fast::hash(name.as_bytes());
    format!("{kept}~{checksum:08x}").into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn long_names_are_cut_without_merging() {
        let [a, b] = ["a", "b"].map(|end| label(&format!("{}{end}", "é".repeat(300)).into()));
        assert!(a != b && a.len() <= MAX_LABEL && a.starts_with("éé"));
    }
}
