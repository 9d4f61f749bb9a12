//! The names and numbers of system calls on x86-64 and arm64.

use std::str::FromStr;

use syscalls::{aarch64, arm, x86, x86_64};

use super::nearest;

/// Both architectures number their calls below this.
const NUMBERS: u32 = 1024;

/// The name of a call that at least one of the architectures has.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Syscall(pub String);

pub fn syscall_name(arch: &str, number: u32) -> Option<&'static str> {
    match arch {
        "x86_64" => x86_64::Sysno::new(number as usize).map(|call| call.name()),
        "aarch64" | "arm64" => match aarch64::Sysno::new(number as usize)?.name() {
            // The table has the name of the kernel's constant. Tools use that of its function.
            "fstatat" => Some("newfstatat"),
            name => Some(name),
        },
        _ => None,
    }
}

/// The same for a 32-bit program on that architecture.
pub fn syscall_name_for_32_bits(arch: &str, number: u32) -> Option<&'static str> {
    match arch {
        "x86_64" => x86::Sysno::new(number as usize).map(|call| call.name()),
        "aarch64" | "arm64" => arm::Sysno::new(number as usize).map(|call| call.name()),
        _ => None,
    }
}

impl Syscall {
    pub fn number(&self, arch: &str) -> Option<u32> {
        (0..NUMBERS).find(|number| syscall_name(arch, *number) == Some(&self.0))
    }
}

impl FromStr for Syscall {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let call = Self(text.trim().to_ascii_lowercase());
        if call.number("x86_64").is_some() || call.number("aarch64").is_some() {
            return Ok(call);
        }
        let hint = nearest(text, x86_64::Sysno::iter().map(|call| call.name()))
            .map(|name| format!("; did you mean {name}?"))
            .unwrap_or_default();
        Err(format!("{text:?} is not a system call{hint}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_has_its_own_number_on_each_architecture() {
        let numbers = |name: &str| {
            ["x86_64", "aarch64"].map(|arch| name.parse::<Syscall>().unwrap().number(arch))
        };
        assert_eq!(numbers("Clock_Nanosleep"), [Some(230), Some(115)]);
        assert_eq!(numbers("newfstatat"), [Some(262), Some(79)]);
        assert_eq!(numbers("open"), [Some(2), None]);
        assert!("futx".parse::<Syscall>().unwrap_err().contains("futex"));
    }
}
