//! Names the setting at a place in a YAML text, as in `sessions[0].every`.

use std::ops::Range;

use serde_saphyr::granit_parser::{Event, Parser};

/// How far a list or mapping has been read.
enum Progress {
    Items(usize),
    /// A mapping's nodes are keys and values in turn.
    Entries {
        nodes: usize,
        last_key: String,
    },
}

impl Progress {
    /// Takes in its next node, whose text is `text` if it is a scalar.
    fn advance(&mut self, text: &str) {
        match self {
            Self::Items(items) => *items += 1,
            Self::Entries { nodes, last_key } => {
                if nodes.is_multiple_of(2) {
                    text.clone_into(last_key);
                }
                *nodes += 1;
            }
        }
    }
}

fn path_of(open: &[Progress]) -> String {
    let mut path = String::new();
    for progress in open {
        match progress {
            Progress::Items(0) | Progress::Entries { nodes: 0, .. } => {}
            Progress::Items(items) => path += &format!("[{}]", items - 1),
            Progress::Entries { last_key, .. } if path.is_empty() => path += last_key,
            Progress::Entries { last_key, .. } => path += &format!(".{last_key}"),
        }
    }
    path
}

/// The path to the node at these characters, or else to the last one before them. It is empty for the document itself.
///
/// A mapping without braces begins at the same character as its first key, but covers none.
pub fn key_path_at(text: &str, characters: Range<usize>) -> String {
    let mut open: Vec<Progress> = Vec::new();
    for (event, span) in Parser::new_from_str(text).map_while(Result::ok) {
        if span.start.index() > characters.start {
            break;
        }
        let (scalar, begun) = match &event {
            Event::Scalar { value, .. } => (value.as_ref(), None),
            Event::Alias { .. } => ("", None),
            Event::SequenceStart { .. } => ("", Some(Progress::Items(0))),
            Event::MappingStart { .. } => {
                let last_key = String::new();
                ("", Some(Progress::Entries { nodes: 0, last_key }))
            }
            Event::SequenceEnd { .. } | Event::MappingEnd { .. } => {
                open.pop();
                continue;
            }
            _ => continue,
        };
        if let Some(innermost) = open.last_mut() {
            innermost.advance(scalar);
        }
        if span.start.index() == characters.start && span.end.index() >= characters.end {
            break;
        }
        open.extend(begun);
    }
    path_of(&open)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_node_is_named_by_the_keys_and_items_above_it() {
        let text = "é: &x 1\nlist:\n- {a: *x, b: [2, 3]}\n- c: 4\n  d: 5\nlast: 6";
        for (node, path) in [
            ("é", "é"),
            ("1", "é"),
            ("{", "list[0]"),
            ("*x", "list[0].a"),
            ("3", "list[0].b[1]"),
            ("c", "list[1].c"),
            ("d", "list[1].d"),
            ("5", "list[1].d"),
            ("6", "last"),
        ] {
            let start = text.split(node).next().unwrap().chars().count();
            assert_eq!(key_path_at(text, start..start + 1), path, "{node}");
        }
        assert_eq!(key_path_at("a:\n  b: 1", 5..5), "a");
    }

    #[test]
    fn a_path_holds_no_value_of_any_text() {
        let pieces = &[
            "\n", "\n  ", "- ", "k: ", "{", "}", "[", "]", ", ", "é: ", "\nk: 7\n", "? ", "*a ",
        ];
        for text in crate::syntax::jumbles(pieces).take(2000) {
            for start in 0..=text.len() {
                let path = key_path_at(&text, start..start + 1);
                assert!(!path.contains('7'), "{text:?}");
            }
        }
    }
}
