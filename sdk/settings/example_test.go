package settings_test

import (
	"errors"
	"fmt"

	"github.com/postern-project/postern/sdk"
	"github.com/postern-project/postern/sdk/sdktest"
	"github.com/postern-project/postern/sdk/settings"
)

func ExampleRegister() {
	type Settings struct {
		Ports settings.Ports `json:"ports"`
	}
	// In a module, this call stands in func init.
	settings.Register(func(s Settings) (sdk.Policy, error) {
		if s.Ports.Contains(10250) {
			return nil, errors.New("closing port 10250 would break kubectl logs")
		}
		return func(r *sdk.Request) sdk.Decision {
			if s.Ports.Contains(r.Port) {
				return sdk.Deny("a closed port")
			}
			return sdk.Pass()
		}, nil
	})

	// The host does the rest.
	policy, _ := sdk.Configure([]byte(`{"ports":[22,"2379-2380"]}`))
	fmt.Println(policy(sdktest.To("192.0.2.7:2380")))
	for _, bad := range []string{`{"ports":"10000-11000"}`, `{"prots":22}`} {
		_, err := sdk.Configure([]byte(bad))
		fmt.Println(err)
	}
	// Output:
	// deny: a closed port
	// closing port 10250 would break kubectl logs
	// unknown setting "prots"
}
