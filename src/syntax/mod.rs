//! Pure parsers of event names, formulas, globs and CPU lists, so that `check` needs no host.

mod cpus;
mod event;
mod formula;
mod generic;
mod glob;
mod release;
mod syscall;

pub use cpus::CpuList;
pub use event::{Body, EventSpec, Modifiers, Term};
pub use formula::Formula;
pub use generic::GenericEvent;
pub use glob::{NameGlob, PathGlob};
pub use release::KernelVersion;
pub use syscall::{Syscall, syscall_name, syscall_name_for_32_bits};

/// A decimal or `0x` hexadecimal number.
pub fn number(text: &str) -> Option<u64> {
    let text = text.trim();
    match text.strip_prefix("0x").or_else(|| text.strip_prefix("0X")) {
        Some(hex) => u64::from_str_radix(hex, 16).ok(),
        None => text.parse().ok(),
    }
}

/// The candidate that `word` is most likely a misspelling of.
pub fn nearest<S: AsRef<str>>(word: &str, candidates: impl IntoIterator<Item = S>) -> Option<S> {
    let word = word.to_lowercase();
    let max_distance = word.len().div_ceil(3);
    let (_, name) = candidates
        .into_iter()
        .map(|name| {
            (
                strsim::osa_distance(&word, &name.as_ref().to_lowercase()),
                name,
            )
        })
        .filter(|(distance, _)| *distance <= max_distance)
        .min_by_key(|(distance, _)| *distance)?;
    Some(name)
}

/// Seeded strings made of `pieces`, for property tests of the parsers.
#[cfg(test)]
pub(crate) fn jumbles(pieces: &'static [&'static str]) -> impl Iterator<Item = String> {
    let mut rng = fastrand::Rng::with_seed(7);
    (0..20_000).map(move |_| {
        (0..rng.usize(..10))
            .map(|_| pieces[rng.usize(..pieces.len())])
            .collect()
    })
}
