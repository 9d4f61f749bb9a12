//! A loop whose instructions are known, for checking counters against.

pub const INSTRUCTIONS_IN_A_ROUND: u64 = 2;

/// It is always inlined, so its samples count for its caller.
#[inline(always)]
pub fn spin(rounds: std::num::NonZeroU64) {
    let rounds = rounds.get();
    // SAFETY: the loop changes only its own register and the flags, and ends since the count is above zero.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        std::arch::asm!("2: dec {0}", "jnz 2b", inout(reg) rounds => _, options(nomem, nostack));
    }
    // SAFETY: as above.
    #[cfg(target_arch = "aarch64")]
    unsafe {
        std::arch::asm!("2: subs {0}, {0}, #1", "b.ne 2b", inout(reg) rounds => _, options(nomem, nostack));
    }
}
