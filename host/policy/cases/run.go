package cases

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"strconv"
	"strings"

	"github.com/postern-project/postern/host/policy/sandbox"
)

// Result is the outcome of one case.
type Result struct {
	Name   string `json:"name"`
	Place  string `json:"place"`
	Passed bool   `json:"passed"`
	Want   string `json:"want"`
	Got    string `json:"got"`
}

// Run puts each case to the module, in the runtime that a server uses. It
// returns an error only if the module cannot run under any settings.
func Run(ctx context.Context, binary []byte, options sandbox.Options, all []Case) ([]Result, error) {
	var module *sandbox.Module
	var loadErr error
	unload := func() {
		if module != nil {
			module.Close()
		}
	}
	defer unload()
	results := make([]Result, len(all))
	for i, c := range all {
		if i == 0 || !bytes.Equal(c.Settings, options.Settings) {
			unload()
			options.Settings = c.Settings
			if module, loadErr = sandbox.Load(ctx, binary, options); loadErr != nil && !errors.Is(loadErr, sandbox.ErrSettings) {
				return nil, loadErr
			}
		}
		r := Result{Name: c.Name, Place: c.Place, Want: c.Want.String()}
		if c.Refusal != "" {
			r.Want = "a refusal of its settings with " + strconv.Quote(c.Refusal)
		}
		if c.Request.Ranking != 0 {
			r.Want = fmt.Sprint("rank ", c.WantRank)
		}
		switch {
		case loadErr != nil:
			words := strings.TrimPrefix(loadErr.Error(), sandbox.ErrSettings.Error())
			r.Got, r.Passed = loadErr.Error(), c.Refusal != "" && strings.Contains(words, c.Refusal)
		case c.Refusal != "":
			r.Got = "it takes the settings"
		case c.Request.Ranking != 0:
			switch ranks, err := module.Rank(0, [][]byte{c.Request.AppendWire(nil)}); {
			case err != nil:
				r.Got = "a failure: " + err.Error()
			case ranks == nil:
				r.Got = "it does not rank " + c.Request.Ranking.String()
			default:
				r.Got, r.Passed = fmt.Sprint("rank ", ranks[0]), ranks[0] == c.WantRank
			}
		default:
			answer, err := module.Decide(c.Request.AppendWire(nil), options.Timeout)
			if r.Got, r.Passed = answer.String(), answer.Matches(c.Want); err != nil {
				r.Got, r.Passed = "a failure: "+err.Error(), false
			}
		}
		results[i] = r
	}
	return results, nil
}
