//! What machine this is, and what the agent may do on it.

use std::path::Path;

use super::{Host, keyed, read};
use crate::model::CpuId;
use crate::syntax::number;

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
    pub fn of_midr(midr: u64) -> Self {
        Self::Arm {
            implementer: (midr >> 24) as u8,
            part: (midr >> 4 & 0xfff) as u16,
            revision: (midr >> 16 & 0xf0 | midr & 0xf) as u8,
        }
    }
}

const ARM_NAMES: [(u8, u16, &str); 10] = [
    (0x41, 0xd0c, "Neoverse-N1"),
    (0x41, 0xd49, "Neoverse-N2"),
    (0x41, 0xd8e, "Neoverse-N3"),
    (0x41, 0xd40, "Neoverse-V1"),
    (0x41, 0xd4f, "Neoverse-V2"),
    (0x41, 0xd84, "Neoverse-V3"),
    (0x48, 0xd01, "Kunpeng-920"),
    (0x6d, 0xd49, "Cobalt-100"),
    (0xc0, 0xac3, "AmpereOne"),
    (0xc0, 0xac4, "AmpereOne-A"),
];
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

impl Machine {
    pub(super) fn read(sys: &Path, proc: &Path) -> Self {
        let cpuinfo = read(proc.join("cpuinfo")).unwrap_or_default();
        let field = |key| {
            keyed(&cpuinfo, key)
                .and_then(|value| value.parse().ok())
                .unwrap_or(0)
        };
        let (family, model) = (field("cpu family"), field("model"));
        let chip = match (
            midr(sys, CpuId(field("processor"))),
            keyed(&cpuinfo, "vendor_id"),
        ) {
            (Some(midr), _) => Chip::of_midr(midr),
            (_, Some("GenuineIntel")) => Chip::Intel { family, model },
            (_, Some("AuthenticAMD")) => Chip::Amd { family, model },
            _ => Chip::Unknown,
        };
        let (arch, cpu_model) = match chip {
            Chip::Arm {
                implementer, part, ..
            } => {
                let name = ARM_NAMES
                    .iter()
                    .find(|row| (row.0, row.1) == (implementer, part));
                (
                    "aarch64",
                    name.map_or(format!("{implementer:#x}:{part:#x}"), |row| {
                        row.2.to_owned()
                    }),
                )
            }
            Chip::Unknown => (
                std::env::consts::ARCH,
                keyed(&cpuinfo, "model name")
                    .unwrap_or("unknown")
                    .to_owned(),
            ),
            _ => (
                "x86_64",
                keyed(&cpuinfo, "model name")
                    .unwrap_or("unknown")
                    .to_owned(),
            ),
        };
        let dmi = |name| {
            read(sys.join("class/dmi/id").join(name))
                .unwrap_or_default()
                .to_lowercase()
        };
        let product = dmi("product_name")
            + &read(sys.join("firmware/devicetree/base/compatible")).unwrap_or_default();
        let virtualized = keyed(&cpuinfo, "flags")
            .is_some_and(|flags| flags.split(' ').any(|flag| flag == "hypervisor"))
            || VIRTUAL_PRODUCTS.iter().any(|name| product.contains(name))
            || (dmi("sys_vendor") == "amazon ec2" && !product.contains("metal"));
        Self {
            hostname: read(proc.join("sys/kernel/hostname")).unwrap_or_default(),
            arch,
            chip,
            cpu_model,
            virtualized,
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
        // The kernel gives its initial namespaces fixed numbers.
        let nested = |name: &str, initial: u32| {
            let link = std::fs::read_link(self.proc.join("self/ns").join(name));
            link.is_ok_and(|link| link.as_os_str() != format!("{name}:[{initial}]").as_str())
        };
        let status = read(self.proc.join("self/status")).unwrap_or_default();
        let capabilities = keyed(&status, "CapEff")
            .and_then(|mask| u64::from_str_radix(mask, 16).ok())
            .unwrap_or(0);
        let has = |capability| {
            rustix::thread::CapabilitySet::from_bits_retain(capabilities).contains(capability)
        };
        Privilege {
            paranoid: self.sysctl("perf_event_paranoid").unwrap_or(2),
            perfmon: has(rustix::thread::CapabilitySet::PERFMON),
            sys_admin: has(rustix::thread::CapabilitySet::SYS_ADMIN),
            sys_ptrace: has(rustix::thread::CapabilitySet::SYS_PTRACE),
            syslog: has(rustix::thread::CapabilitySet::SYSLOG),
            ipc_lock: has(rustix::thread::CapabilitySet::IPC_LOCK),
            seccomp: keyed(&status, "Seccomp") == Some("2"),
            user_namespace: nested("user", 0xEFFF_FFFD),
            pid_namespace: nested("pid", 0xEFFF_FFFC),
        }
    }

    /// The most that one buffer may take. The kernel limits the locked memory of all together, so a large buffer on the
    /// first CPU would leave the other CPUs and sources none.
    pub fn buffer_limit(&self) -> u64 {
        const BUFFERS_A_CPU: u64 = 8;
        let privilege = self.privilege();
        let own = rustix::process::getrlimit(rustix::process::Resource::Memlock).current;
        let Some(own) = own.filter(|_| !privilege.ipc_lock && privilege.paranoid >= 0) else {
            return u64::MAX;
        };
        let free = self
            .sysctl("perf_event_mlock_kb")
            .unwrap_or(516)
            .clamp(0, 1 << 30) as u64
            * 1024;
        1 << ((free + own / self.online().0.len().max(1) as u64) / BUFFERS_A_CPU)
            .max(32 << 10)
            .ilog2()
    }

    /// Whether the kernel unmaps itself while user code runs, which keeps the SPE driver from loading.
    pub fn kpti(&self) -> bool {
        read(self.sys.join("devices/system/cpu/vulnerabilities/meltdown"))
            .is_some_and(|state| state.contains("PTI"))
    }
}
