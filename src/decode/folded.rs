//! Reads folded stacks, one line for each: `main;parse;read 12`.

use crate::model::{Frame, FrameTable, Function, Map, Profile, Row, SampleType};

fn count(word: &str) -> Option<u64> {
    let fraction = || {
        let number = word.parse::<f64>().ok()?;
        (number.is_finite() && number >= 0.0).then(|| number.round() as u64)
    };
    word.parse().ok().or_else(fraction)
}

/// The numbers are taken to count samples.
pub fn parse(text: &str) -> Result<Profile, String> {
    let mut table = FrameTable::default();
    let mut frames = Map::<&str, u32>::default();
    let mut rows = Vec::new();
    for (index, line) in text.trim_start_matches('\u{feff}').lines().enumerate() {
        let line = line.trim();
        if line.is_empty() || line.starts_with('#') {
            continue;
        }
        let parts = line.rsplit_once(char::is_whitespace);
        let Some((names, samples)) = parts.and_then(|(names, last)| Some((names, count(last)?)))
        else {
            let number = index + 1;
            return Err(format!(
                "line {number} is not a folded stack, which ends in a space and a count"
            ));
        };
        let frame_of = |name| {
            *frames.entry(name).or_insert_with(|| {
                let function = table.add_function(Function {
                    name: name.into(),
                    module: "".into(),
                });
                table.add_frame(Frame {
                    function,
                    ..Frame::default()
                })
            })
        };
        let stack = names.rsplit(';').map(str::trim).map(frame_of).collect();
        rows.extend(Row::of_stack(stack, samples, samples));
    }
    Ok(Profile::of_rows(SampleType::SAMPLES, table, rows))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn lines(profile: &Profile) -> Vec<(Vec<&str>, u64)> {
        let name = |frame: &u32| &*profile.function(*frame).name;
        let line = |row: &Row| (row.stack.iter().map(name).collect(), row.weight);
        profile.rows.iter().map(line).collect()
    }

    #[test]
    fn a_file_as_an_editor_saves_it_reads_like_a_clean_one() {
        let profile = parse("\u{feff}# by hand\r\nmain;operator new 3\r\n\r\n main\t2.0 ").unwrap();
        let expected = [(vec!["operator new", "main"], 3), (vec!["main"], 2)];
        assert_eq!(lines(&profile), expected);
        assert!(parse("a 1\na;b\n").unwrap_err().starts_with("line 2"));
    }

    #[test]
    fn any_text_is_an_error_or_has_no_empty_stack() {
        let words = [
            "a",
            ";",
            " ",
            "\n",
            "\r",
            "#",
            "7",
            "-1",
            "1e400",
            "é",
            "18446744073709551615",
        ];
        let mut rng = fastrand::Rng::with_seed(15);
        for _ in 0..20_000 {
            let text: String = (0..rng.usize(..12))
                .map(|_| rng.choice(words).unwrap())
                .collect();
            if let Ok(profile) = parse(&text) {
                assert!(lines(&profile).iter().all(|(stack, _)| !stack.is_empty()));
                assert_eq!(profile.total_weight(), profile.total_samples());
            }
        }
    }
}
