package sdk

import "errors"

// Policy decides one request. It may keep the request and its strings, unless it has called [ReuseRequests].
type Policy func(*Request) Decision

// Factory makes a policy from the module's settings, a JSON object that is {}
// if the operator gave none. An error refuses the settings, and the operator
// sees its text.
type Factory func(settingsJSON []byte) (Policy, error)

var (
	registered    Factory
	reuseRequests bool //nolint:unused // only a module's build reads it
)

// ReuseRequests promises that this module keeps no request, and no string, [Labels] or [Names]
// from one, after it has answered: the next request overwrites them. Use [strings.Clone] for
// what must last. A call then allocates nothing, and takes about half the time. Call it from init.
func ReuseRequests() { reuseRequests = true }

// Register makes p this module's policy. Call it once, from an init function.
// The module then refuses any settings; package settings is for one that has some.
func Register(p Policy) {
	RegisterFactory(func(settingsJSON []byte) (Policy, error) {
		if string(settingsJSON) != "{}" {
			return nil, errors.New("this policy takes no settings")
		}
		return p, nil
	})
}

// RegisterFactory is [Register] for a policy that reads its settings itself.
// The factory runs once in each instance, before the first request.
func RegisterFactory(f Factory) {
	if registered != nil {
		panic("sdk: a module can register only one policy")
	}
	registered = f
}

// Configure makes the registered policy, as the host does when it starts an
// instance. Tests reach it through package sdktest.
func Configure(settingsJSON []byte) (Policy, error) {
	if registered == nil {
		return nil, errors.New("no policy is registered; call sdk.Register from func init, since func main never runs")
	}
	if len(settingsJSON) == 0 {
		settingsJSON = []byte("{}")
	}
	return registered(settingsJSON)
}
