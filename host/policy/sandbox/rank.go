package sandbox

import (
	"fmt"
	"time"

	"github.com/postern-project/postern/sdk"
)

// Rank has the module score each request, in its wire form. All of them together
// have the module's timeout. It returns nil if the module declines to rank them.
func (m *Module) Rank(requests [][]byte) ([]int32, error) {
	if m.compiled.ExportedFunctions()[exportRank] == nil {
		return nil, nil
	}
	s, err := m.pool.acquire(m.options.Timeout + stallAllowance)
	if err != nil {
		return nil, err
	}
	defer m.pool.release(s)
	ranks, err := s.instance.rankAll(requests, m.options.Timeout)
	if err != nil {
		s.discard()
	}
	return ranks, err
}

func (in *instance) rankAll(requests [][]byte, timeout time.Duration) (ranks []int32, err error) {
	for _, request := range requests {
		reply, err := in.exchange(in.rank, request, timeout)
		if err != nil {
			return nil, err
		}
		rank, ranked, err := sdk.ParseRank(string(reply))
		switch {
		case err != nil:
			return nil, fmt.Errorf("its rank is invalid: %w", err)
		case !ranked:
			return nil, nil
		}
		ranks = append(ranks, rank)
		timeout -= in.budget.spent
	}
	return ranks, nil
}
