package sdk

import (
	"errors"
	"strconv"

	"github.com/postern-project/postern/sdk/wire"
)

const tagRank wire.Tag = 1

// Ranking says what the host is choosing among when it asks for a rank.
type Ranking uint8

// The rankings. The zero value is a request for a decision.
const (
	// RankingEndpoints orders a Service's endpoints. The host tries the highest
	// first and the others if it fails, and asks for a decision on each that it tries.
	RankingEndpoints Ranking = iota + 1
	// RankingOwners picks among the nodes that share the address that was asked
	// for. Only the highest is tried. A tie is refused as ambiguous, unless the
	// decision for each of those nodes is direct.
	RankingOwners
)

// String returns the name that case files use.
func (r Ranking) String() string {
	switch r {
	case RankingEndpoints:
		return "endpoints"
	case RankingOwners:
		return "owners"
	}
	return "ranking-" + strconv.Itoa(int(r))
}

// Ranker scores one candidate; higher is better. Candidates that one module
// ranks equal are ordered by the next, the built-in last, and then at random.
type Ranker func(*Request) int32

var rankers = map[Ranking]Ranker{}

// RegisterRanker makes rank this module's ranker for one kind of choice. Call it
// from init or, if it depends on the settings, from the factory.
func RegisterRanker(of Ranking, rank Ranker) { rankers[of] = rank }

// RegisteredRanker returns what [RegisterRanker] was last given, or nil. Tests
// reach it through package sdktest.
func RegisteredRanker(of Ranking) Ranker { return rankers[of] }

// AppendRank appends a ranker's answer as the ABI lays it out.
func AppendRank(b []byte, rank int32) []byte {
	return wire.Append(b, tagRank, string([]byte{byte(rank), byte(rank >> 8), byte(rank >> 16), byte(rank >> 24)}))
}

// ParseRank reads what [AppendRank] wrote. It reports false for an answer with
// no rank, by which a module declines the whole choice.
func ParseRank(message string) (rank int32, ranked bool, err error) {
	records := wire.NewReader(message)
	for records.Next() {
		switch {
		case records.Tag == tagRank && len(records.Value()) == 4:
			rank, ranked = int32(wire.Uint(records.Value())), true
		case records.Tag == tagRank:
			return 0, false, errors.New("the rank is not four bytes long")
		case !records.Tag.Optional():
			return 0, false, unknownRecord(records.Tag)
		}
	}
	return rank, ranked, records.Err()
}
