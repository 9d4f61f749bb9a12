//! Rust and C++ names. A short mangled name can expand without end, so the output is capped.

use std::fmt::{self, Write};

use super::table::MAX_NAME;
use crate::model::Text;

struct Capped(String);

impl Write for Capped {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        self.0.push_str(text);
        if self.0.len() > MAX_NAME {
            Err(fmt::Error)
        } else {
            Ok(())
        }
    }
}

fn demangle_bare(name: &str) -> Option<String> {
    let mut out = Capped(String::new());
    // A C++ name with no parameters reads as Rust too, so old-style Rust must show its hash.
    let may_be_rust = name.starts_with("_R") || name.contains("17h");
    if may_be_rust && let Ok(rust) = rustc_demangle::try_demangle(name) {
        write!(out, "{rust:#}").ok()?;
    } else if name.starts_with("_Z") {
        let options = cpp_demangle::DemangleOptions::new().no_return_type();
        let symbol = cpp_demangle::Symbol::new(name).ok()?;
        symbol.structured_demangle(&mut out, &options).ok()?;
    } else {
        return None;
    }
    Some(out.0)
}

/// A name that does not demangle loses only its version.
pub fn demangle(name: &Text) -> Text {
    let (bare, suffix) = name.split_at(name.find('@').unwrap_or(name.len()));
    // Only a debug file spells out versions such as `@@GLIBC_2.17`, and a name must not depend on having one.
    let is_version = suffix
        .trim_start_matches('@')
        .starts_with(|first: char| first.is_ascii_uppercase());
    match demangle_bare(bare) {
        Some(plain) if is_version => plain.into(),
        Some(plain) => (plain + suffix).into(),
        None if is_version => bare.into(),
        None => name.clone(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rust_and_cpp_are_demangled_and_the_rest_is_kept() {
        for (mangled, plain) in [
            ("_ZN4core3fmt5write17h0123456789abcdefE", "core::fmt::write"),
            ("_RNvCs1234_3app4main", "app::main"),
            ("_ZN2ns3addEii@plt", "ns::add(int, int)@plt"),
            ("main.(*T).f", "main.(*T).f"),
            ("f", "f"),
            ("clock_gettime@GLIBC_2.2.5", "clock_gettime"),
            ("_ZN2ns3addEii@@LIBNS_1", "ns::add(int, int)"),
            ("gopkg.in/yaml@v2.f", "gopkg.in/yaml@v2.f"),
            ("_Zbroken", "_Zbroken"),
        ] {
            assert_eq!(&*demangle(&mangled.into()), plain);
        }
    }

    #[test]
    fn a_name_that_doubles_at_each_step_is_left_mangled() {
        let steps: String = "0123456789ABCDEFGHIJKLMNOPQRSTUVW"
            .chars()
            .map(|n| format!("S_IS{n}_S{n}_E"))
            .collect();
        let bomb: Text = format!("_Z1f1pIiiE{steps}").into();
        assert_eq!(demangle(&bomb), bomb);
    }
}
