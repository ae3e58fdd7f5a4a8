package sandbox

import (
	"fmt"
	"time"

	"github.com/postern-project/postern/sdk"
)

// Rank has the module score each request, in its wire form. All of them together
// have the module's timeout. It returns nil if the module declines to rank them.
// key is as in [Call].
func (m *Module) Rank(key uint64, requests [][]byte) ([]int32, error) {
	if m.compiled.ExportedFunctions()[exportRank] == nil {
		return nil, nil
	}
	s, err := m.pool.acquire(key, m.options.Timeout+stallAllowance)
	if err != nil {
		return nil, err
	}
	defer m.pool.release(s)
	ranks, spent, err := s.instance.rankAll(requests, m.options.Timeout)
	m.pool.costs.record(key, spent)
	if err != nil {
		s.discard()
	}
	return ranks, err
}

func (in *instance) rankAll(requests [][]byte, timeout time.Duration) (ranks []int32, spent time.Duration, err error) {
	for _, request := range requests {
		reply, err := in.exchange(in.rank, request, timeout-spent)
		if spent += in.budget.spent; err != nil {
			return nil, spent, err
		}
		rank, ranked, err := sdk.ParseRank(string(reply))
		switch {
		case err != nil:
			return nil, spent, fmt.Errorf("its rank is invalid: %w", err)
		case !ranked:
			return nil, spent, nil
		}
		ranks = append(ranks, rank)
	}
	return ranks, spent, nil
}
