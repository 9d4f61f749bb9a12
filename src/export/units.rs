//! Figures as people read them in a terminal.

use std::time::{Duration, SystemTime};

pub fn percent(share: f64) -> String {
    format!("{:.2}%", 100.0 * share)
}

pub fn seconds(seconds: f64) -> String {
    match Duration::try_from_secs_f64(seconds) {
        Ok(duration) => format!("{duration:.2?}"),
        Err(_) => format!("{seconds}s"),
    }
}

/// A profile's weight, in the unit of its sample type.
pub fn weight(weight: f64, unit: &str) -> String {
    match unit {
        "nanoseconds" => seconds(weight / 1e9),
        "count" | "weight" => format!("{weight:.0}"),
        unit => format!("{weight:.0} {unit}"),
    }
}

/// RFC 3339, with milliseconds.
pub fn time(time: SystemTime) -> String {
    let latest = SystemTime::UNIX_EPOCH + Duration::from_secs(253_402_300_799);
    humantime::format_rfc3339_millis(time.clamp(SystemTime::UNIX_EPOCH, latest)).to_string()
}

pub fn unix_seconds(time: SystemTime) -> f64 {
    let since = time.duration_since(SystemTime::UNIX_EPOCH);
    since.unwrap_or_default().as_secs_f64()
}
