"""The parts of FHIR's type system that cannot be inferred from JSON."""

from decimal import Decimal


def _split_names(text: str) -> frozenset[str]:
    return frozenset(text.split())


NUMBER_TYPES = (int, float, Decimal)
TEMPORAL_TYPES = _split_names("date dateTime instant time")
STRING_TYPES = _split_names("base64Binary canonical code id markdown oid string uri url uuid xhtml")
QUANTITY_TYPES = ("Quantity", "Age", "Count", "Distance", "Duration")
COMPLEX_TYPES = _split_names("""
    Address Age Annotation Attachment Availability BackboneElement CodeableConcept CodeableReference Coding
    ContactDetail ContactPoint Contributor Count DataRequirement Distance Dosage Duration Expression
    ExtendedContactDetail Extension HumanName Identifier Meta Money Narrative ParameterDefinition Period Quantity
    Range Ratio RatioRange Reference RelatedArtifact SampledData Signature Timing TriggerDefinition UsageContext
""")

# The Python types that can hold each FHIR type.
PYTHON_TYPES: dict[str, tuple[type, ...]] = {
    "boolean": (bool,),
    "decimal": NUMBER_TYPES,
    "integer64": (int, str),
    **dict.fromkeys(("integer", "positiveInt", "unsignedInt"), (int,)),
    **dict.fromkeys(STRING_TYPES | TEMPORAL_TYPES, (str,)),
    **dict.fromkeys(COMPLEX_TYPES, (dict,)),
}

# Elements that are a choice type anywhere in R4B or R5: JSON names `value` as `valueQuantity`, `valueString` and so on.
CHOICE_ELEMENTS = _split_names("""
    abatement actor additive address age allowed amount answer artifact asNeeded author born bounds characteristic
    chargeItem citeAs code collected concentration content cost coverage created date deceased defaultValue
    definition detail diagnosis dose doseNumber due duration effective endpoint entity event example fastingStatus
    fixed generatedBy identified indication instance instances instantiates instruction item legallyBinding link
    location manufacturer maxValue measureScore medication minValue minimumVolume module multipleBirth name network
    occurence occurred occurrence offset onset participantEffective pattern performed period presentation
    probability procedure product quantity rate reported scheduled sequence seriesDoses serviced source sourceScope
    start statusReason strength structureProfile studyEffective subject substance substanceDefinition target
    targetItem targetScope time timing topic used value versionAlgorithm when
""")

# The resource types of R4, R4B and R5. Without this list, a misspelled type would silently match nothing.
RESOURCE_TYPES = _split_names("""
    Account ActivityDefinition ActorDefinition AdministrableProductDefinition AdverseEvent AllergyIntolerance
    Appointment AppointmentResponse ArtifactAssessment AuditEvent Basic Binary BiologicallyDerivedProduct
    BiologicallyDerivedProductDispense BodyStructure Bundle CapabilityStatement CarePlan CareTeam CatalogEntry
    ChargeItem ChargeItemDefinition Citation Claim ClaimResponse ClinicalImpression ClinicalUseDefinition CodeSystem
    Communication CommunicationRequest CompartmentDefinition Composition ConceptMap Condition ConditionDefinition
    Consent Contract Coverage CoverageEligibilityRequest CoverageEligibilityResponse DetectedIssue Device
    DeviceAssociation DeviceDefinition DeviceDispense DeviceMetric DeviceRequest DeviceUsage DeviceUseStatement
    DiagnosticReport DocumentManifest DocumentReference EffectEvidenceSynthesis Encounter EncounterHistory Endpoint
    EnrollmentRequest EnrollmentResponse EpisodeOfCare EventDefinition Evidence EvidenceReport EvidenceVariable
    ExampleScenario ExplanationOfBenefit FamilyMemberHistory Flag FormularyItem GenomicStudy Goal GraphDefinition
    Group GuidanceResponse HealthcareService ImagingSelection ImagingStudy Immunization ImmunizationEvaluation
    ImmunizationRecommendation ImplementationGuide Ingredient InsurancePlan InventoryItem InventoryReport Invoice
    Library Linkage List Location ManufacturedItemDefinition Measure MeasureReport Media Medication
    MedicationAdministration MedicationDispense MedicationKnowledge MedicationRequest MedicationStatement
    MedicinalProduct MedicinalProductAuthorization MedicinalProductContraindication MedicinalProductDefinition
    MedicinalProductIndication MedicinalProductIngredient MedicinalProductInteraction MedicinalProductManufactured
    MedicinalProductPackaged MedicinalProductPharmaceutical MedicinalProductUndesirableEffect MessageDefinition
    MessageHeader MolecularSequence NamingSystem NutritionIntake NutritionOrder NutritionProduct Observation
    ObservationDefinition OperationDefinition OperationOutcome Organization OrganizationAffiliation
    PackagedProductDefinition Parameters Patient PaymentNotice PaymentReconciliation Permission Person
    PlanDefinition Practitioner PractitionerRole Procedure Provenance Questionnaire QuestionnaireResponse
    RegulatedAuthorization RelatedPerson RequestGroup RequestOrchestration Requirements ResearchDefinition
    ResearchElementDefinition ResearchStudy ResearchSubject RiskAssessment RiskEvidenceSynthesis Schedule
    SearchParameter ServiceRequest Slot Specimen SpecimenDefinition StructureDefinition StructureMap Subscription
    SubscriptionStatus SubscriptionTopic Substance SubstanceDefinition SubstanceNucleicAcid SubstancePolymer
    SubstanceProtein SubstanceReferenceInformation SubstanceSourceMaterial SubstanceSpecification SupplyDelivery
    SupplyRequest Task TerminologyCapabilities TestPlan TestReport TestScript Transport ValueSet VerificationResult
    VisionPrescription
""")


def get_choice_suffix(type_name: str) -> str:
    """Return the suffix that `type_name` adds to a choice element's name, such as `DateTime` for `dateTime`."""
    return type_name[:1].upper() + type_name[1:]


TYPE_BY_SUFFIX = {get_choice_suffix(name): name for name in PYTHON_TYPES}
