//! What machine this is, and what the agent may do on it.

use std::path::Path;

use rustix::process::{Resource, getrlimit};
use rustix::thread::CapabilitySet;

use super::{Host, keyed, read};
use crate::model::CpuId;
use crate::syntax::{KernelVersion, number};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Chip {
    /// `revision` is `0x12` for r1p2.
    Arm {
        implementer: u8,
        part: u16,
        revision: u8,
    },
    Intel {
        family: u32,
        model: u32,
    },
    Amd {
        family: u32,
        model: u32,
    },
    Unknown,
}

impl Chip {
    /// Decodes Arm's `MIDR_EL1` register.
    pub fn of_midr(midr: u64) -> Self {
        let variant = (midr >> 20) & 0xf;
        let revision = midr & 0xf;
        Self::Arm {
            implementer: (midr >> 24) as u8,
            part: ((midr >> 4) & 0xfff) as u16,
            revision: ((variant << 4) | revision) as u8,
        }
    }

    fn read(sys: &Path, cpuinfo: &str) -> Self {
        let field = |key| {
            let value = keyed(cpuinfo, key).and_then(|value| value.parse().ok());
            value.unwrap_or(0)
        };
        if let Some(midr) = midr(sys, CpuId(field("processor"))) {
            return Self::of_midr(midr);
        }
        let family = field("cpu family");
        let model = field("model");
        match keyed(cpuinfo, "vendor_id") {
            Some("GenuineIntel") => Self::Intel { family, model },
            Some("AuthenticAMD") => Self::Amd { family, model },
            _ => Self::Unknown,
        }
    }

    /// From a recording's `AuthenticAMD,25,1,1`. Other vendors are unknown.
    pub fn of_amd_cpuid(cpuid: &str) -> Self {
        let numbers = cpuid.strip_prefix("AuthenticAMD,").unwrap_or_default();
        let mut numbers = numbers.split(',').map_while(|number| number.parse().ok());
        match (numbers.next(), numbers.next()) {
            (Some(family), Some(model)) => Self::Amd { family, model },
            _ => Self::Unknown,
        }
    }

    pub fn is_zen3(self) -> bool {
        matches!(self, Self::Amd { family: 0x19, model: 0..=0xF | 0x20..=0x5F })
    }

    /// Of the cores that have SPE, those before Armv8.5: Neoverse N1 and V1, and Kunpeng 920.
    fn lacks_e0pd(self) -> bool {
        matches!(
            self,
            Self::Arm {
                implementer: 0x41,
                part: 0xd0c | 0xd40,
                ..
            } | Self::Arm {
                implementer: 0x48,
                part: 0xd01,
                ..
            }
        )
    }

    fn arch(self) -> &'static str {
        match self {
            Self::Arm { .. } => "aarch64",
            Self::Intel { .. } | Self::Amd { .. } => "x86_64",
            Self::Unknown => std::env::consts::ARCH,
        }
    }
}

fn arm_name(implementer: u8, part: u16) -> String {
    let name = match (implementer, part) {
        (0x41, 0xd0c) => "Neoverse-N1",
        (0x41, 0xd49) => "Neoverse-N2",
        (0x41, 0xd8e) => "Neoverse-N3",
        (0x41, 0xd40) => "Neoverse-V1",
        (0x41, 0xd4f) => "Neoverse-V2",
        (0x41, 0xd84) => "Neoverse-V3",
        (0x48, 0xd01) => "Kunpeng-920",
        (0x6d, 0xd49) => "Cobalt-100",
        (0xc0, 0xac3) => "AmpereOne",
        (0xc0, 0xac4) => "AmpereOne-A",
        _ => return format!("{implementer:#x}:{part:#x}"),
    };
    name.to_owned()
}

/// The kernel gives its initial namespaces fixed inode numbers.
const INITIAL_USER_NAMESPACE: u32 = 0xEFFF_FFFD;
const INITIAL_PID_NAMESPACE: u32 = 0xEFFF_FFFC;
/// The kernel's defaults for `perf_event_paranoid` and `perf_event_mlock_kb`.
const DEFAULT_PARANOID: i64 = 2;
const DEFAULT_MLOCK_KB: i64 = 516;
/// The `Seccomp` line of a process that has a filter.
const SECCOMP_FILTER: &str = "2";
/// How many buffers the locked memory of one CPU is split into.
const BUFFERS_A_CPU: u64 = 8;
const MIN_BUFFER_SIZE: u64 = 32 << 10;
/// What the firmware of a virtual machine calls its product. Arm has no CPU flag that says so.
const VIRTUAL_PRODUCTS: [&str; 6] = [
    "virt",
    "qemu",
    "kvm",
    "google compute",
    "cloud ecs",
    "openstack",
];

#[derive(Clone, Debug)]
pub struct Machine {
    pub hostname: String,
    pub arch: &'static str,
    pub chip: Chip,
    pub cpu_model: String,
    pub virtualized: bool,
}

pub(super) fn midr(sys: &Path, cpu: CpuId) -> Option<u64> {
    number(&read(sys.join(format!(
        "devices/system/cpu/cpu{cpu}/regs/identification/midr_el1"
    )))?)
}

fn is_virtualized(sys: &Path, cpuinfo: &str) -> bool {
    let dmi = |name| {
        let value = read(sys.join("class/dmi/id").join(name));
        value.unwrap_or_default().to_lowercase()
    };
    let device_tree = read(sys.join("firmware/devicetree/base/compatible")).unwrap_or_default();
    let product = dmi("product_name") + &device_tree;
    let flags = keyed(cpuinfo, "flags").unwrap_or_default();
    flags.split(' ').any(|flag| flag == "hypervisor")
        || VIRTUAL_PRODUCTS.iter().any(|name| product.contains(name))
        || (dmi("sys_vendor") == "amazon ec2" && !product.contains("metal"))
}

impl Machine {
    pub(super) fn read(sys: &Path, proc: &Path) -> Self {
        let cpuinfo = read(proc.join("cpuinfo")).unwrap_or_default();
        let chip = Chip::read(sys, &cpuinfo);
        let cpu_model = match chip {
            Chip::Arm {
                implementer, part, ..
            } => arm_name(implementer, part),
            _ => keyed(&cpuinfo, "model name")
                .unwrap_or("unknown")
                .to_owned(),
        };
        Self {
            hostname: read(proc.join("sys/kernel/hostname")).unwrap_or_default(),
            arch: chip.arch(),
            chip,
            cpu_model,
            virtualized: is_virtualized(sys, &cpuinfo),
        }
    }
}

#[derive(Clone, Copy, Debug, serde::Serialize)]
pub struct Privilege {
    pub paranoid: i64,
    pub perfmon: bool,
    pub sys_admin: bool,
    pub sys_ptrace: bool,
    pub syslog: bool,
    pub ipc_lock: bool,
    pub seccomp: bool,
    pub user_namespace: bool,
    pub pid_namespace: bool,
}

impl Host {
    pub fn privilege(&self) -> Privilege {
        let nested = |name: &str, initial: u32| {
            let link = std::fs::read_link(self.proc.join("self/ns").join(name));
            link.is_ok_and(|link| link.as_os_str() != format!("{name}:[{initial}]").as_str())
        };
        let status = read(self.proc.join("self/status")).unwrap_or_default();
        let capabilities = keyed(&status, "CapEff")
            .and_then(|mask| u64::from_str_radix(mask, 16).ok())
            .unwrap_or(0);
        let has = |capability| CapabilitySet::from_bits_retain(capabilities).contains(capability);
        Privilege {
            paranoid: self
                .sysctl("perf_event_paranoid")
                .unwrap_or(DEFAULT_PARANOID),
            perfmon: has(CapabilitySet::PERFMON),
            sys_admin: has(CapabilitySet::SYS_ADMIN),
            sys_ptrace: has(CapabilitySet::SYS_PTRACE),
            syslog: has(CapabilitySet::SYSLOG),
            ipc_lock: has(CapabilitySet::IPC_LOCK),
            seccomp: keyed(&status, "Seccomp") == Some(SECCOMP_FILTER),
            user_namespace: nested("user", INITIAL_USER_NAMESPACE),
            pid_namespace: nested("pid", INITIAL_PID_NAMESPACE),
        }
    }

    /// The most that one buffer may take. The kernel limits the locked memory of all together, so a large buffer on the
    /// first CPU would leave the other CPUs and sources none.
    pub fn buffer_limit(&self) -> u64 {
        let privilege = self.privilege();
        if privilege.ipc_lock || privilege.paranoid < 0 {
            return u64::MAX;
        }
        let Some(own_limit) = getrlimit(Resource::Memlock).current else {
            return u64::MAX;
        };
        // Each CPU has an allowance, and what passes it counts against the process's own limit.
        let allowance_kb = self
            .sysctl("perf_event_mlock_kb")
            .unwrap_or(DEFAULT_MLOCK_KB);
        let allowance = allowance_kb.clamp(0, 1 << 30) as u64 * 1024;
        let cpus = self.online().0.len().max(1) as u64;
        let size = (allowance + own_limit / cpus) / BUFFERS_A_CPU;
        // A buffer's size is a power of two.
        1 << size.max(MIN_BUFFER_SIZE).ilog2()
    }

    /// Whether the kernel unmaps itself while user code runs, which keeps the SPE driver from loading.
    pub fn kpti(&self) -> bool {
        read(self.sys.join("devices/system/cpu/vulnerabilities/meltdown"))
            .is_some_and(|state| state.contains("PTI"))
    }

    /// KASLR turns KPTI on where a core lacks E0PD, and sysfs then still says "Not affected".
    pub fn may_have_kpti_for_kaslr(&self) -> bool {
        const OFF: [&str; 5] = ["nokaslr", "kpti=off", "kpti=0", "kpti=no", "kpti=n"];
        let cmdline = read(self.proc.join("cmdline")).unwrap_or_default();
        self.machine.chip.lacks_e0pd() && !cmdline.split(' ').any(|word| OFF.contains(&word))
    }

    pub fn kernel_version(&self) -> Option<KernelVersion> {
        KernelVersion::of(&read(self.proc.join("sys/kernel/osrelease"))?)
    }
}
