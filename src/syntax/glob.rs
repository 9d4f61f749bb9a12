//! Globs for cgroup paths, and for the names of functions, processes and PMUs.

use std::str::FromStr;

use globset::{GlobBuilder, GlobMatcher};

const MAX_LEN: usize = 1024;
const MAX_BRACE_GROUPS: usize = 16;

/// `*` is any text and `?` one character. All else is literal, since function names are full of brackets.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NameGlob(String);

impl NameGlob {
    pub fn new(pattern: &str) -> Self {
        Self(pattern.to_owned())
    }

    pub fn matches(&self, name: &str) -> bool {
        wildmatch::WildMatch::new(&self.0).matches(name)
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl FromStr for NameGlob {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if text.is_empty() || text.len() > MAX_LEN {
            return Err(format!("a pattern has 1 to {MAX_LEN} bytes"));
        }
        Ok(Self::new(text))
    }
}

/// `*` is one path component, `**` any depth, and a backslash is literal, as in systemd's `\x2d`.
#[derive(Clone, Debug)]
pub struct PathGlob {
    matcher: GlobMatcher,
    /// Whether it was written with a closing slash, as `/a/`.
    is_tree: bool,
}

impl PathGlob {
    /// The glob that matches one path alone.
    pub fn literal(path: &str) -> Result<Self, String> {
        Ok(Self {
            matcher: compile(&globset::escape(path))?,
            is_tree: false,
        })
    }

    pub fn matches(&self, path: &str) -> bool {
        // The root has no component for a `*` to stand for.
        self.matcher.is_match(path) && (path != "/" || self.as_str() == "/")
    }

    /// The pattern, without a closing slash.
    pub fn as_str(&self) -> &str {
        self.matcher.glob().glob()
    }

    /// If it was written with a closing slash, the glob for all that lies below its matches.
    pub fn descendants(&self) -> Option<Self> {
        if !self.is_tree {
            return None;
        }
        Some(Self {
            matcher: compile(&format!("{}/**", self.as_str())).ok()?,
            is_tree: false,
        })
    }
}

impl PartialEq for PathGlob {
    fn eq(&self, other: &Self) -> bool {
        self.as_str() == other.as_str()
    }
}

fn compile(pattern: &str) -> Result<GlobMatcher, String> {
    let glob = GlobBuilder::new(pattern)
        .literal_separator(true)
        .backslash_escape(false)
        .build()
        .map_err(|error| error.to_string())?;
    Ok(glob.compile_matcher())
}

impl FromStr for PathGlob {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        NameGlob::from_str(text)?;
        if !text.starts_with('/') && !text.starts_with("**") {
            return Err(format!(
                "{text:?} must start with / or **, as in /system.slice/*"
            ));
        }
        if text.starts_with("/sys/fs/cgroup/") {
            return Err(format!(
                "{text:?} must be a path from the hierarchy's root, without /sys/fs/cgroup"
            ));
        }
        if text.matches('{').count() > MAX_BRACE_GROUPS {
            return Err(format!(
                "a pattern has at most {MAX_BRACE_GROUPS} {{a,b}} groups"
            ));
        }
        // Joining paths in a template easily doubles a slash, and no cgroup's path has two in a row.
        let mut pattern = text.to_owned();
        while pattern.contains("//") {
            pattern = pattern.replace("//", "/");
        }
        let is_tree = pattern != "/" && pattern.ends_with('/');
        if is_tree {
            pattern.pop();
        }
        Ok(Self {
            matcher: compile(&pattern)?,
            is_tree,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_star_is_one_component_and_a_backslash_is_literal() {
        for (glob, path, expected) in [
            ("/a/*", "/a/b", true),
            ("/a/*", "/a/b/c", false),
            ("/a/*/", "/a/b", true),
            ("/a//b//", "/a/b", true),
            ("/*", "/", false),
            ("/", "/", true),
            ("/a/**", "/a/b/c", true),
            ("**/x.scope", "/a/b/x.scope", true),
            (r"/a\x2db/*", r"/a\x2db/é", true),
        ] {
            assert_eq!(
                glob.parse::<PathGlob>().unwrap().matches(path),
                expected,
                "{glob} on {path}"
            );
        }
    }

    #[test]
    fn brackets_in_a_name_are_literal() {
        assert!(NameGlob::new("*operator[]*").matches("std::map<a/b>::operator[](int)"));
        assert!(!NameGlob::new("f[ab]").matches("fa"));
    }

    #[test]
    fn any_text_parses_or_is_refused_with_a_reason() {
        for text in
            crate::syntax::jumbles(&["/", "*", "{", "}", ",", "[", "]", "\\", "é", "!", "-"])
                .take(3000)
        {
            assert!(
                text.parse::<PathGlob>()
                    .err()
                    .is_none_or(|reason| !reason.is_empty())
            );
        }
    }
}
