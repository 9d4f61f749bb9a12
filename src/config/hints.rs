//! Remedies for the usual slips in YAML, which the parser explains only in its own terms.

/// The keys that can follow the `-` of a list. Any other word there may be an event, such as `cycles:u`.
const FIRST_KEYS_OF_ITEMS: [&str; 3] = ["name", "kind", "preset"];

/// The key of a text that starts like `interval:5s`.
fn key_without_space(text: &str) -> Option<&str> {
    let (key, value) = text.trim_start().split_once(':')?;
    let is_key = !key.is_empty() && key.chars().all(|c| c.is_ascii_lowercase() || c == '_');
    let lacks_space = value.starts_with(|c: char| !c.is_whitespace()) && !value.starts_with("//");
    (is_key && lacks_space).then_some(key)
}

fn lacks_space_after_colon(line: &str) -> bool {
    let of_line = match line.strip_prefix("- ") {
        Some(item) => key_without_space(item).is_some_and(|key| FIRST_KEYS_OF_ITEMS.contains(&key)),
        None => key_without_space(line).is_some(),
    };
    let of_braces = line.split_once('{').is_some_and(|(_, inside)| {
        let before_lists = inside.split(['[', '}']).next().unwrap_or_default();
        let mut entries = before_lists.split([',', '{']);
        entries.any(|entry| key_without_space(entry).is_some())
    });
    of_line || of_braces
}

/// Whether a value starts like a list and goes on after it, as `[::]:10164` does.
fn has_text_after_brackets(value: &str) -> bool {
    value.starts_with('[')
        && value.split_once(']').is_some_and(|(inside, after)| {
            !inside[1..].contains(['[', '{', '"', '\''])
                && after.starts_with(|c: char| !c.is_whitespace() && !",]}".contains(c))
        })
}

/// Whether a value starts with `*`, which makes it an alias, and the text has no such anchor.
fn has_unknown_alias(line: &str, text: &str) -> bool {
    let before_quotes = line.split(['"', '\'']).next().unwrap_or_default();
    let after_quotes = line.rsplit(['"', '\'']).next().unwrap_or_default();
    let values = [before_quotes, after_quotes]
        .into_iter()
        .flat_map(|part| part.split(": "))
        .flat_map(|part| part.split(['[', ']', '}', ',']))
        .map(|value| value.trim_start_matches(['-', ' ']).trim_end());
    // One search of the text is enough, however many aliases a line has.
    let mut names = values.filter_map(|value| value.strip_prefix('*'));
    names
        .next()
        .is_some_and(|name| name.is_empty() || !text.contains(&format!("&{name}")))
}

fn remedy(line: &str, text: &str) -> Option<&'static str> {
    if line.starts_with('\t') {
        return Some("indent with spaces, not tabs");
    }
    let line = line.split(" #").next().unwrap_or_default().trim();
    if has_unknown_alias(line, text) {
        return Some("a value starts with *, so quote it, as in \"*malloc*\"");
    }
    let after_key_or_dash = line.split(": ").skip(1).chain(line.strip_prefix("- "));
    for value in after_key_or_dash.map(str::trim_start) {
        if has_text_after_brackets(value) {
            return Some("a value starts with [, so quote it, as in \"[::]:10164\"");
        }
        if value.starts_with(['@', '`', '%']) {
            return Some("a value starts with @, ` or %, so quote it");
        }
    }
    if lacks_space_after_colon(line) {
        return Some("add a space after the key's colon, as in `interval: 5s`");
    }
    None
}

/// Says what to change, for an error at this line. It never quotes the file, which may hold secrets.
pub fn hint(text: &str, error_line: usize) -> Option<String> {
    let lines: Vec<_> = text.lines().collect();
    if let Some(index) = lines.iter().position(|line| line.contains('\u{a0}')) {
        return Some(format!(
            "line {} has a no-break space, which YAML does not take for a space",
            index + 1
        ));
    }
    // The parser often notices a slip only on the next line that holds anything.
    let up_to_error = lines.iter().enumerate().take(error_line);
    let with_content = up_to_error.filter(|(_, line)| super::yaml::has_content(line));
    for (index, line) in with_content.rev().take(2) {
        if let Some(remedy) = remedy(line, text) {
            return Some(format!("line {}: {remedy}", index + 1));
        }
    }
    None
}
