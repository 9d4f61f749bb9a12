//! The probes that time one function.
//!
//! A function without a return of its own ends in tail calls, so the functions that it jumps to are probed too. One
//! that has a return is probed alone: its tail calls often go to hot functions, whose traps would use up the budget.

use super::probe_sites::Sites;
use crate::model::Map;

const MAX_RETURNS: usize = 32;
/// Tail calls are followed through so many functions, and until the function has so many probes.
const MAX_CALLEES: usize = 16;
const MAX_PROBES: usize = 48;

/// What a probe's hit says of a call. One instruction may have several, which then happen in this order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Role {
    Entry,
    /// The start of a function that a tail call goes to. Others call it too.
    CalleeEntry,
    TailCall,
    Return,
}

#[derive(Clone, Debug, PartialEq)]
pub struct PlannedProbe {
    pub address: u64,
    pub roles: Vec<Role>,
}

/// Decodes the function that starts at an address. `None` if none does.
type SitesAt<'a> = &'a dyn Fn(u64) -> Option<Result<Sites, &'static str>>;

struct Plan<'a> {
    sites_at: SitesAt<'a>,
    probes: Vec<(u64, Role)>,
    /// By start, whether a function that was decoded leads to a probed return.
    leads_to_return: Map<u64, bool>,
}

impl Plan<'_> {
    fn add_function(&mut self, start: u64, sites: &Sites, entry: Role) {
        self.probes.push((start.wrapping_add(sites.entry), entry));
        for offset in &sites.returns {
            self.probes
                .push((start.wrapping_add(*offset), Role::Return));
        }
    }

    /// Returns whether any of them leads to a return.
    fn add_tail_calls(&mut self, start: u64, sites: &Sites) -> bool {
        let without_any = self.probes.len();
        for jump in &sites.jumps_out {
            let without_this = self.probes.len();
            let address = start.wrapping_add(jump.offset);
            self.probes.push((address, Role::TailCall));
            if self.probes.len() > MAX_PROBES
                || !self.add_callee(start.wrapping_add_signed(jump.target))
            {
                self.probes.truncate(without_this);
            }
        }
        self.probes.len() > without_any
    }

    /// Returns whether it leads to a return. If not, the probes that it has added are of no use.
    fn add_callee(&mut self, start: u64) -> bool {
        if let Some(known) = self.leads_to_return.get(&start) {
            return *known;
        }
        if self.leads_to_return.len() > MAX_CALLEES {
            return false;
        }
        let Some(decoded) = (self.sites_at)(start) else {
            return false;
        };
        // A jump back to a function that is still being followed is not probed.
        self.leads_to_return.insert(start, false);
        let Ok(sites) = decoded else {
            return false;
        };
        self.add_function(start, &sites, Role::CalleeEntry);
        if self.probes.len() > MAX_PROBES {
            return false;
        }
        let leads = self.add_tail_calls(start, &sites) || !sites.returns.is_empty();
        self.leads_to_return.insert(start, leads);
        leads
    }

    fn finish(mut self) -> Vec<PlannedProbe> {
        self.probes.sort_unstable();
        let by_address = self.probes.chunk_by(|one, next| one.0 == next.0);
        let mut planned = Vec::from_iter(by_address.map(|at_one| PlannedProbe {
            address: at_one[0].0,
            roles: at_one.iter().map(|(_, role)| *role).collect(),
        }));
        planned.sort_by_key(|probe| probe.roles.contains(&Role::Entry));
        planned
    }
}

/// The entry is the last, so that no call begins whose end would go unseen. An error says why it cannot be timed.
pub fn plan_probes(
    start: u64,
    sites: &Sites,
    sites_at: SitesAt,
) -> Result<Vec<PlannedProbe>, &'static str> {
    if sites.returns.contains(&sites.entry) {
        return Err("it returns at once");
    }
    if sites.returns.len() > MAX_RETURNS {
        return Err("it has more than 32 returns");
    }
    let mut plan = Plan {
        sites_at,
        probes: Vec::new(),
        leads_to_return: Map::from_iter([(start, false)]),
    };
    plan.add_function(start, sites, Role::Entry);
    if sites.returns.is_empty() && !plan.add_tail_calls(start, sites) {
        return Err("it never returns, or only by a jump through a pointer or into another file");
    }
    Ok(plan.finish())
}

#[cfg(test)]
mod tests {
    use super::Role::*;
    use super::*;
    use crate::symbols::probe_sites::JumpOut;

    /// Function `n` starts at `100 * n`. Its jumps are its first instructions, and its returns lie from offset 50 on.
    struct Function {
        returns: u64,
        jumps_to: Vec<i64>,
    }

    fn function(returns: u64, jumps_to: &[i64]) -> Function {
        let jumps_to = jumps_to.into();
        Function { returns, jumps_to }
    }

    /// The probes for the first of some functions.
    fn plan(functions: &[Function]) -> Result<Vec<(u64, Vec<Role>)>, &'static str> {
        let sites_at = |start: u64| {
            let function = functions.get(start as usize / 100)?;
            let jump = |(offset, to): (u64, &i64)| JumpOut {
                offset,
                target: 100 * to - start as i64,
            };
            Some(Ok(Sites {
                entry: 0,
                returns: (50..50 + function.returns).collect(),
                jumps_out: (0..).zip(&function.jumps_to).map(jump).collect(),
            }))
        };
        let probes = plan_probes(0, &sites_at(0).unwrap()?, &sites_at)?;
        let as_pair = |probe: PlannedProbe| (probe.address, probe.roles);
        Ok(probes.into_iter().map(as_pair).collect())
    }

    #[test]
    fn a_function_with_a_return_is_probed_alone() {
        let probes = plan(&[function(1, &[1]), function(1, &[])]);
        assert_eq!(probes, Ok(vec![(50, vec![Return]), (0, vec![Entry])]));
    }

    #[test]
    fn a_function_that_returns_at_once_or_in_too_many_places_gets_no_probe() {
        let sites = Sites {
            entry: 6,
            returns: vec![6, 9],
            jumps_out: Vec::new(),
        };
        assert_eq!(plan_probes(0, &sites, &|_| None), Err("it returns at once"));
        assert_eq!(plan(&[function(32, &[])]).unwrap().len(), 33);
        assert!(plan(&[function(33, &[])]).unwrap_err().contains("32"));
    }

    #[test]
    fn tail_calls_are_followed_as_far_as_they_lead_to_a_return() {
        let functions = [
            function(0, &[1, 2, 9]),
            function(0, &[3]),
            function(0, &[0]),
            function(1, &[1]),
        ];
        let expected = vec![
            (100, vec![CalleeEntry, TailCall]),
            (300, vec![CalleeEntry]),
            (350, vec![Return]),
            (0, vec![Entry, TailCall]),
        ];
        assert_eq!(plan(&functions), Ok(expected));
        assert!(plan(&functions[..3]).unwrap_err().contains("never returns"));
    }

    #[test]
    fn any_functions_get_few_probes_and_each_probed_jump_ends_at_a_probe() {
        let mut rng = fastrand::Rng::with_seed(18);
        let mut followed = 0;
        for _ in 0..2000 {
            let functions = Vec::from_iter((0..30).map(|_| {
                let jumps_to = Vec::from_iter((0..rng.usize(..6)).map(|_| rng.i64(0..33)));
                function(rng.choice([0, 0, 0, 1, 20]).unwrap(), &jumps_to)
            }));
            let Ok(probes) = plan(&functions) else {
                continue;
            };
            assert!(probes.len() <= MAX_PROBES);
            assert!(probes.last().unwrap().1.contains(&Entry));
            for (address, _) in probes.iter().filter(|(_, roles)| roles.contains(&TailCall)) {
                let to = functions[*address as usize / 100].jumps_to[*address as usize % 100];
                let landing = probes.iter().find(|(other, _)| *other == 100 * to as u64);
                assert_eq!(landing.unwrap().1[0], CalleeEntry);
                followed += 1;
            }
        }
        assert!(followed > 1000);
    }
}
