//! Times as a request gives them, and the intervals that lie between two.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use super::Interval;

/// As seconds this is the year 5138, and as milliseconds 1973.
const LEAST_MILLISECONDS: f64 = 1e11;

/// Reads `now`, `now-5m`, RFC 3339 or Unix seconds.
pub fn parse_time(text: &str, now: SystemTime) -> Result<SystemTime, String> {
    let invalid = || {
        format!(
            "{text:?} is not a time: write now, now-5m, 2026-01-31T12:00:00Z or seconds since 1970"
        )
    };
    let lower = text.trim().to_ascii_lowercase();
    if let Some(offset) = lower.strip_prefix("now") {
        if offset.is_empty() {
            return Ok(now);
        }
        let age = offset.trim_start().strip_prefix('-').ok_or_else(invalid)?;
        let age = humantime::parse_duration(age.trim()).map_err(|_| invalid())?;
        let time = now.checked_sub(age).unwrap_or(SystemTime::UNIX_EPOCH);
        return Ok(time.max(SystemTime::UNIX_EPOCH));
    }
    if let Ok(seconds) = lower.parse::<f64>() {
        if seconds.is_finite() && seconds >= LEAST_MILLISECONDS {
            return Err(format!(
                "{text:?} is too large for seconds since 1970: is it milliseconds?"
            ));
        }
        let since = Duration::try_from_secs_f64(seconds).map_err(|_| invalid())?;
        return Ok(SystemTime::UNIX_EPOCH + since);
    }
    // In a URL, the + of an offset reads as a space unless it is escaped.
    let with_plus = lower
        .rsplit_once(' ')
        .map(|(time, offset)| format!("{time}+{offset}"));
    let mut spellings = [lower.clone()].into_iter().chain(with_plus);
    let time = spellings.find_map(|one| chrono::DateTime::parse_from_rfc3339(&one).ok());
    let time = SystemTime::from(time.ok_or_else(invalid)?);
    Ok(time.max(SystemTime::UNIX_EPOCH))
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct TimeSpan {
    pub from: SystemTime,
    pub until: SystemTime,
}

fn middle(from: SystemTime, until: SystemTime) -> SystemTime {
    from + until.duration_since(from).unwrap_or_default() / 2
}

impl TimeSpan {
    /// The intervals whose middle lies in it, so that two spans that meet share none. If there are none, it may lie
    /// within one.
    pub fn select(&self, intervals: &[Arc<Interval>]) -> Vec<Arc<Interval>> {
        let those = |test: &dyn Fn(SystemTime, SystemTime) -> bool| {
            let all = intervals.iter();
            Vec::from_iter(
                all.filter(|one| test(one.time.start, one.time.end()))
                    .cloned(),
            )
        };
        let within = those(&|start, end| (self.from..self.until).contains(&middle(start, end)));
        if !within.is_empty() {
            return within;
        }
        those(&|start, end| (start..end).contains(&middle(self.from, self.until)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(seconds: u64) -> SystemTime {
        SystemTime::UNIX_EPOCH + Duration::from_secs(seconds)
    }

    #[test]
    fn every_spelling_of_a_time_is_read_and_a_bad_one_is_named() {
        let now = at(1_000_000_000);
        for (text, seconds) in [
            ("now", 1_000_000_000),
            (" NOW - 5M", 999_999_700),
            ("now-1h30m", 999_994_600),
            ("now-900years", 0),
            ("999999000", 999_999_000),
            ("2001-09-09T01:46:40Z", 1_000_000_000),
            ("2001-09-09T03:46:40+02:00", 1_000_000_000),
            ("2001-09-09T03:46:40 02:00", 1_000_000_000),
            ("2001-09-09 01:46:40z", 1_000_000_000),
        ] {
            assert_eq!(parse_time(text, now), Ok(at(seconds)), "{text}");
        }
        for text in [
            "",
            "yesterday",
            "now-5",
            "now+5m",
            "-3",
            "nan",
            "inf",
            "2001-09-09",
        ] {
            assert!(parse_time(text, now).unwrap_err().contains("is not a time"));
        }
        assert!(
            parse_time("1000000000000", now)
                .unwrap_err()
                .contains("milliseconds")
        );
    }

    #[test]
    fn any_text_is_an_error_or_a_time_since_1970() {
        let words = [
            "now",
            "-",
            "+",
            " ",
            "9999999999",
            "1e9",
            "h",
            "y",
            "0000-01-01T00:00:00",
            "Z",
            "23:59",
            "é",
        ];
        let mut rng = fastrand::Rng::with_seed(14);
        for _ in 0..20_000 {
            let text: String = (0..rng.usize(..5))
                .map(|_| rng.choice(words).unwrap())
                .collect();
            let time = parse_time(&text, at(5000)).ok();
            assert!(time.is_none_or(|time| time >= at(0)), "{text}");
        }
    }
}
