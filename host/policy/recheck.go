package policy

import (
	"reflect"
	"slices"

	"github.com/postern-project/postern/host/config"
	"github.com/postern-project/postern/sdk"
)

// RecheckNeeded gets a value once a module with existing: close has been added
// or has changed. It is for one reader, which then calls [Chain.Recheck] for each open connection.
func (c *Chain) RecheckNeeded() <-chan struct{} { return c.recheck }

// Recheck reports whether a module with existing: close denies the request of an
// open connection. A failure closes nothing. It counts and records nothing.
func (c *Chain) Recheck(r *sdk.Request) (verdict Verdict, mustClose bool) {
	c.put(r, func(s *generation, q *question) (Verdict, bool) {
		for rest := s.without((*entry).monitored); len(rest.entries) > 0; {
			var current bool
			if verdict, current = rest.run(q, nil); !current || verdict.Action != sdk.ActionDeny {
				return verdict, current
			}
			i := slices.Index(rest.entries, rest.find(verdict.Module))
			if mustClose = verdict.Err == nil && rest.entries[i].closesExisting(); mustClose {
				break
			}
			// This module leaves open connections alone, but a later one may not.
			rest.entries = rest.entries[i+1:]
		}
		return verdict, true
	})
	return verdict, mustClose
}

func (e *entry) closesExisting() bool {
	return e.module != nil && !e.monitored() && e.options.Existing == config.ExistingClose
}

func needsRecheck(before, after *generation) bool {
	return slices.ContainsFunc(after.entries, func(e *entry) bool {
		old := before.find(e.name)
		return e.closesExisting() && (old == nil || old.module != e.module || !reflect.DeepEqual(old.options, e.options))
	})
}
