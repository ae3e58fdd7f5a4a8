package policy

import (
	"errors"
	"slices"
	"time"

	"golang.org/x/time/rate"

	"github.com/postern-project/postern/host/policy/sandbox"
	"github.com/postern-project/postern/sdk"
)

var rankFailures = rate.Sometimes{Interval: 10 * time.Second}

// Rank returns each candidate's place: 0 for the best, and the same for equals.
// An earlier module's rank counts before a later one's. A module that is
// monitored, or that fails, has no say: ranking admits nothing.
func (c *Chain) Rank(candidates []*sdk.Request) []int {
	scores := make([][]int32, len(candidates))
	for s, err := c.snapshot(); err == nil; s, err = c.snapshot() {
		if clear(scores); c.score(s, candidates, scores) {
			break
		}
	}
	betterFirst := func(a, b []int32) int { return slices.Compare(b, a) }
	sorted := slices.SortedFunc(slices.Values(scores), betterFirst)
	places := make([]int, len(scores))
	for i, score := range scores {
		places[i], _ = slices.BinarySearchFunc(sorted, score, betterFirst)
	}
	return places
}

// score reports false if a reload has closed one of the generation's modules.
func (c *Chain) score(s *generation, candidates []*sdk.Request, scores [][]int32) (current bool) {
	requests := make([][]byte, len(candidates))
	key := uint64(len(candidates)) // so that it is not the key of a decision
	for i, r := range candidates {
		var q question
		q.encode(r, s.mode)
		requests[i], key = q.call.Request, key+q.call.Key
	}
	for _, e := range s.entries {
		if e.module == nil || e.monitored() {
			continue
		}
		ranks, err := e.module.Rank(key, requests)
		if errors.Is(err, sandbox.ErrClosed) {
			return false
		}
		if err != nil {
			rankFailures.Do(func() {
				c.log.Warn("A policy failed to rank, and has no say in the order", "policy", e.name, "error", err)
			})
		}
		for i, rank := range ranks {
			scores[i] = append(scores[i], rank)
		}
	}
	return true
}
